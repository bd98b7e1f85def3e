"""`<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>`. GLM 4.5 adds line breaks."""

import re

from detokenizer.parsers.calls import MAX_NAME_LENGTH, CallWriter, ToolParser, read_name
from detokenizer.parsers.reader import Reader, Reading
from detokenizer.parsers.untyped_values import UntypedArguments

_CALL, _CALL_END = "<tool_call>", "</tool_call>"
_KEY, _KEY_END = "<arg_key>", "</arg_key>"
_VALUE, _VALUE_END = "<arg_value>", "</arg_value>"
_KEY_TEXT = re.compile(r"[^<]*")


def _read_call(reader: Reader, call: CallWriter) -> Reading[None]:
    call.set_name((yield from read_name(reader)))
    yield from reader.take_space()
    arguments = UntypedArguments(call)
    tag = yield from reader.expect(_KEY, _CALL_END)
    while tag == _KEY:
        key = yield from reader.take_run(_KEY_TEXT, MAX_NAME_LENGTH)
        yield from reader.expect(_KEY_END)
        yield from reader.take_space()
        yield from reader.expect(_VALUE)
        arguments.begin_value(key.strip())
        tag = yield from _read_value(reader, arguments)
        arguments.end_value()
    arguments.end_call()


def _read_value(reader: Reader, arguments: UntypedArguments) -> Reading[str]:
    """Returns the tag after the value. Nothing is escaped, so a tag is text unless the right one follows."""
    while True:
        yield from reader.copy_until((_VALUE_END, _CALL_END), arguments.write, with_hidden=True)
        tag = yield from reader.expect(_VALUE_END, _CALL_END)
        space = yield from reader.take_space()
        if tag == _VALUE_END:
            if next_tag := (yield from reader.skip(_KEY, _CALL_END)):
                return next_tag
        # Models sometimes forget to close the last value.
        elif (yield from reader.peek(_CALL)) or reader.model_stopped_here:
            return tag
        arguments.write(tag + space)


TOOLS = ToolParser(
    _read_call, openers=(_CALL,), closers=(_CALL_END,), inner_markers=(_KEY, _KEY_END, _VALUE, _VALUE_END)
)
