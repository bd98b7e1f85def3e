"""Splits a chat reply's text into reasoning, content and tool calls, wherever that text is cut."""

from detokenizer.parsers import harmony
from detokenizer.parsers.call_finder import CallFinder
from detokenizer.parsers.reader import Reader, Reading
from detokenizer.parsers.reasoning import read_reasoning, read_wrapped_answer
from detokenizer.parsers.registry import REASONING_PARSERS, TOOL_PARSERS
from detokenizer.reply_delta import ReplyDelta
from tokenline.protocol.reply_formats import OutputParserConfig


class OutputParser:
    """Joins a reasoning parser and a tool parser, and runs them as far as the text goes."""

    def __init__(self, config: OutputParserConfig, delta: ReplyDelta) -> None:
        self._config = config
        self._delta = delta
        self._reader = Reader()
        self._reasoning = REASONING_PARSERS[config.reasoning_format]
        tools = TOOL_PARSERS[config.tool_format]
        self._finder = CallFinder(self._reader, tools, config, delta)
        wrapper = self._reasoning.answer_wrapper or tools.answer_wrapper
        # No grammar puts an answer in one, so there its tags are the answer's own.
        self._wrapper = None if config.has_constrained_answer else wrapper
        # Often special tokens, which the text would otherwise leave out.
        self.markers = frozenset({*self._reasoning.markers, *tools.markers, *(self._wrapper or ())})
        self._reading = self._read_reply()

    @property
    def is_in_call(self) -> bool:
        return self._finder.is_in_call

    def feed(self, text: str, is_hidden: bool = False) -> None:
        """Hidden text counts as a marker or in a call's arguments, but is never content or reasoning."""
        self._reader.feed(text, is_hidden)
        next(self._reading, None)

    def end(self, is_cut: bool) -> None:
        """`is_cut` if the token limit ended the reply, and not the model."""
        self._reader.end(is_cut)
        next(self._reading, None)

    def _read_reply(self) -> Reading[None]:
        config = self._config
        space = ""
        if self._reasoning.delimiters:
            space = yield from read_reasoning(
                self._reader, self._reasoning, self._finder, config.starts_in_reasoning
            )
        if "harmony" in (config.reasoning_format, config.tool_format):
            yield from harmony.read_messages(self._reader, self._finder, config, space)
        elif self._wrapper:
            yield from read_wrapped_answer(self._reader, self._wrapper, self._finder, space)
        else:
            yield from self._finder.read_answer(space)
