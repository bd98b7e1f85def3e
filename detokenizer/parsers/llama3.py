"""`{"name": "f", "parameters": {...}}`, maybe after `<|python_tag|>`, or `<function=f>{...}</function>`."""

from detokenizer.parsers.calls import CallWriter, ToolParser, read_name
from detokenizer.parsers.json_calls import read_json_arguments, read_json_calls
from detokenizer.parsers.reader import Reader, Reading


def _read_calls(reader: Reader, call: CallWriter) -> Reading[None]:
    if (yield from reader.skip("<function=")):
        call.set_name((yield from read_name(reader)))
        yield from reader.expect(">")
        yield from read_json_arguments(reader, call)
    else:
        yield from read_json_calls(reader, call)


TOOLS = ToolParser(
    _read_calls,
    openers=("<|python_tag|>", "<|python_start|>"),
    closers=("<|python_end|>", "</function>"),
    inline_starts=("<function=",),
    leading_starts=("{", "["),
    separators=(";", ","),
)
