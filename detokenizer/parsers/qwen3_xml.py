"""`<tool_call><function=f><parameter=a>1</parameter></function></tool_call>`, with a line for each part."""

import re

from detokenizer.parsers.calls import MAX_NAME_LENGTH, CallWriter, ToolParser, read_name
from detokenizer.parsers.json_calls import read_json_calls
from detokenizer.parsers.reader import Reader, Reading
from detokenizer.parsers.untyped_values import UntypedArguments

_FUNCTION, _FUNCTION_END = "<function=", "</function>"
_PARAMETER, _PARAMETER_END = "<parameter=", "</parameter>"
_CALL_END = "</tool_call>"
_VALUE_ENDS = (_PARAMETER_END, _PARAMETER, _FUNCTION_END)
_KEY = re.compile(r"[^<>\n]*")


def _read_call(reader: Reader, call: CallWriter) -> Reading[None]:
    yield from reader.take_space()
    # These models sometimes fall back on the JSON of their forerunners.
    if (yield from reader.peek("{")):
        yield from read_json_calls(reader, call)
        return
    yield from reader.expect(_FUNCTION)
    call.set_name((yield from read_name(reader)))
    yield from reader.expect(">")
    yield from reader.take_space()
    arguments = UntypedArguments(call)
    tag = yield from reader.expect(_PARAMETER, _FUNCTION_END)
    while tag == _PARAMETER:
        key = yield from reader.take_run(_KEY, MAX_NAME_LENGTH)
        yield from reader.expect(">")
        arguments.begin_value(key.strip())
        tag = yield from _read_value(reader, arguments)
        arguments.end_value()
    arguments.end_call()


def _read_value(reader: Reader, arguments: UntypedArguments) -> Reading[str]:
    """Returns the tag after the value. Nothing is escaped, so a tag is text unless it stands as tags do."""
    # A line break before the closing tag is not part of the value.
    line_break = ""

    def write(text: str) -> None:
        nonlocal line_break
        text = line_break + text
        line_break = "\n" if text.endswith("\n") else ""
        arguments.write(text.removesuffix("\n"))

    yield from reader.skip("\n")
    while True:
        yield from reader.copy_until(_VALUE_ENDS, write, with_hidden=True)
        tag = yield from reader.expect(*_VALUE_ENDS)
        # Models sometimes forget to close a parameter.
        if tag == _PARAMETER and line_break:
            return tag
        space = yield from reader.take_space()
        if tag == _PARAMETER_END:
            if next_tag := (yield from reader.skip(_PARAMETER, _FUNCTION_END)):
                return next_tag
            if (yield from reader.peek(_CALL_END)):
                return _FUNCTION_END
        elif tag == _FUNCTION_END and ((yield from reader.peek(_CALL_END)) or reader.model_stopped_here):
            return tag
        write(tag + space)


TOOLS = ToolParser(
    _read_call,
    openers=("<tool_call>",),
    closers=(_CALL_END,),
    inline_starts=(_FUNCTION,),
)
