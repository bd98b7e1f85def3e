"""A JSON list of calls, within `<|tool_call|>` and `<|/tool_call|>` or after the word `functools`."""

from detokenizer.parsers.calls import CallWriter, ToolParser
from detokenizer.parsers.json_calls import read_json_calls
from detokenizer.parsers.reader import Reader, Reading


def _read_calls(reader: Reader, call: CallWriter) -> Reading[None]:
    yield from reader.skip("functools")
    yield from read_json_calls(reader, call)


TOOLS = ToolParser(
    _read_calls,
    openers=("<|tool_call|>",),
    closers=("<|/tool_call|>",),
    inline_starts=("functools[",),
)
