"""Finds the tool calls in a reply's answer and in its reasoning, and passes on the text around them."""

from detokenizer.parsers.calls import CallWriter, ReadCalls, ToolParser
from detokenizer.parsers.json_calls import read_json_calls
from detokenizer.parsers.reader import Mismatch, Reader, Reading
from detokenizer.reply_delta import ReplyDelta
from tokenline.protocol.reply_formats import OutputParserConfig


class CallFinder:
    def __init__(
        self, reader: Reader, tools: ToolParser, config: OutputParserConfig, delta: ReplyDelta
    ) -> None:
        self.is_in_call = False
        self._reader = reader
        self._tools = tools
        self._config = config
        self._delta = delta
        self._starts = tools.openers + tools.inline_starts

    def read_answer(self, space: str = "") -> Reading[None]:
        """Reads to the end. `space` was taken just before."""
        reader, tools = self._reader, self._tools
        if not self._starts and not tools.leading_starts:
            self._delta.add_content(space)
            yield from reader.copy_until((), self._delta.add_content)
            return

        space += yield from reader.take_space()
        start = yield from reader.peek(*self._starts, *tools.leading_starts)
        if not start and self._config.is_call_forced:
            yield from self.read_calls(read_json_calls, is_marked=False)
            yield from reader.take_space()
        elif not start:
            self._delta.add_content(space)
        # Until something has been opened, a closer is only text.
        closers: tuple[str, ...] = ()
        while True:
            if not start:
                # Within an answer that a grammar shapes, every marker is.
                markers = () if self._config.has_constrained_answer else self._starts + closers
                start = yield from reader.copy_until(markers, self._delta.add_content)
                if not start:
                    return
                space = ""
            is_marked = start in tools.openers
            if is_marked or start in closers:
                reader.take(len(start))
            if start not in closers and (yield from self.read_calls(tools.read_calls, is_marked, space)):
                closers = tools.closers
                space = yield from self._skip_to_next_call()
                start = yield from reader.peek(*self._starts, *tools.leading_starts)
                if not start and not (yield from reader.at_end()):
                    self._delta.add_content(space)
            else:
                closers = tools.closers if is_marked else closers
                start = None

    def read_calls(self, read_calls: ReadCalls, is_marked: bool, space: str = "") -> Reading[bool]:
        """False if they were not calls. What was read of them is then content, after `space`."""
        reader = self._reader
        call = CallWriter(reader, self._config, self._delta, is_marked)
        reader.start_recording()
        matched = yield from self._try(read_calls(reader, call))
        text = reader.stop_recording()
        if not matched:
            may_be_cut_call = (is_marked or call.name) and (yield from reader.at_end())
            if not (may_be_cut_call and reader.is_cut_here):
                self._delta.add_content(space + text)
        return matched

    def read_thought(self) -> Reading[None]:
        """Calls count only if the model stops after them, with the thought open. Others are just drafts."""
        reader = self._reader
        while (yield from reader.copy_until(self._starts, self._delta.add_reasoning)):
            call = CallWriter(reader, self._config, None, is_marked=True)
            reader.start_recording()
            matched = yield from self._try(self._read_drafts(call))
            text = reader.stop_recording()
            if not (matched and reader.model_stopped_here):
                self._delta.add_reasoning(text)
                continue
            for name, arguments in call.drafts:
                self._delta.begin_call(name)
                self._delta.add_arguments(arguments)
                self._delta.end_call()

    def _read_drafts(self, call: CallWriter) -> Reading[None]:
        reader = self._reader
        while (yield from reader.peek(*self._starts, *self._tools.leading_starts)):
            yield from reader.skip(*self._tools.openers)
            yield from self._tools.read_calls(reader, call)
            yield from self._skip_to_next_call()

    def _skip_to_next_call(self) -> Reading[str]:
        """Returns the last space, which belongs to any content that follows."""
        space = yield from self._reader.take_space()
        if (yield from self._reader.skip(*self._tools.closers, *self._tools.separators)):
            space = yield from self._reader.take_space()
        return space

    def _try(self, reading: Reading[None]) -> Reading[bool]:
        self.is_in_call = True
        try:
            yield from reading
        except Mismatch:
            return False
        finally:
            self.is_in_call = False
        return True
