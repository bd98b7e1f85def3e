"""What a tool parser is, and where it writes the calls that it reads."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from detokenizer.parsers.reader import Mismatch, Reader, Reading
from detokenizer.reply_delta import ReplyDelta
from tokenline.protocol.reply_formats import OutputParserConfig

# A call is sent once it is whole, so that no client runs one that the model never finished. Past this many
# characters of arguments, someone is waiting to see them, and they stream.
MAX_HELD_ARGUMENTS = 256
MAX_NAME_LENGTH = 256
_NAME = re.compile(r"[\w.-]*")


class CallWriter:
    """Takes the calls after one opening, each as a name and the JSON text of its arguments, in any order."""

    def __init__(
        self, reader: Reader, config: OutputParserConfig, delta: ReplyDelta | None, is_marked: bool
    ) -> None:
        """With no `delta`, calls only collect in `drafts`."""
        # With no marker before it, text is a call only if it names a tool and has nothing else.
        self.is_marked = is_marked
        self.may_be_answer = config.has_constrained_answer and not is_marked
        self.name: str | None = None
        self.drafts: list[tuple[str, str]] = []
        self._reader = reader
        self._config = config
        self._delta = delta
        # A call that a grammar forces is well formed, and clients show it as an answer while it grows.
        self._max_held = 0 if config.is_call_forced and delta else MAX_HELD_ARGUMENTS
        self._held: list[str] = []
        self._length = 0
        self._is_streaming = False

    @property
    def parameters(self) -> dict[str, Any]:
        return self._config.tool_parameters.get(self.name or "", {})

    def set_name(self, name: str) -> None:
        # A call to an unknown tool is reported, so that the client can tell the model. A draft is not.
        may_be_unknown = self.is_marked and self._delta is not None
        if not name or not (may_be_unknown or name in self._config.tool_names):
            raise Mismatch
        self.name = name
        self.write("")

    def write(self, arguments: str) -> None:
        self._held.append(arguments)
        self._length += len(arguments)
        if self._delta and self.name and self._length > self._max_held:
            self._send(self._delta, self.name)

    def end(self) -> None:
        if not self._length:
            self.write("{}")
        if self.name is None or not (self._length > self._max_held or _is_object("".join(self._held))):
            raise Mismatch
        if self._delta:
            self._send(self._delta, self.name)
            self._delta.end_call()
            self._reader.start_recording()
        else:
            self.drafts.append((self.name, "".join(self._held)))
        self.name = None
        self._held = []
        self._length = 0
        self._is_streaming = False

    def _send(self, delta: ReplyDelta, name: str) -> None:
        if not self._is_streaming:
            self._is_streaming = True
            self._reader.stop_recording()
            delta.begin_call(name)
        delta.add_arguments("".join(self._held))
        self._held = []


ReadCalls = Callable[[Reader, CallWriter], Reading[None]]


@dataclass(frozen=True)
class ToolParser:
    # Reads one call, or one list of them. Raises Mismatch at what is neither.
    read_calls: ReadCalls
    # Markers around what `read_calls` reads.
    openers: tuple[str, ...] = ()
    closers: tuple[str, ...] = ()
    # Ordinary text with which a call may begin: anywhere, or only before any content. The grammar for
    # strict tools must know every way to begin.
    inline_starts: tuple[str, ...] = ()
    leading_starts: tuple[str, ...] = ()
    # May follow a call.
    separators: tuple[str, ...] = ()
    inner_markers: tuple[str, ...] = ()
    # Markers that may be around the whole answer.
    answer_wrapper: tuple[str, str] | None = None

    @property
    def markers(self) -> tuple[str, ...]:
        return self.openers + self.closers + self.inline_starts + self.inner_markers


def read_name(reader: Reader) -> Reading[str]:
    yield from reader.take_space()
    return (yield from reader.take_run(_NAME, MAX_NAME_LENGTH))


def read_list(reader: Reader, call: CallWriter, read_call: ReadCalls) -> Reading[None]:
    """`[call, call]`"""
    yield from reader.expect("[")
    while True:
        yield from reader.take_space()
        yield from read_call(reader, call)
        yield from reader.take_space()
        yield from reader.skip(",")
        yield from reader.take_space()
        if (yield from reader.skip("]")):
            return


def json_string_content(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _is_object(arguments: str) -> bool:
    try:
        return isinstance(json.loads(arguments), dict)
    except ValueError:
        return False
