"""`[f(a=1), g(b="x")]`, as Llama 3.2 and Llama 4 write."""

from detokenizer.parsers.calls import CallWriter, ToolParser, read_list, read_name
from detokenizer.parsers.json_calls import read_json_call
from detokenizer.parsers.literals import PYTHON, copy_literal
from detokenizer.parsers.reader import Mismatch, Reader, Reading


def read_python_call(reader: Reader, call: CallWriter) -> Reading[None]:
    # After their marker, these models also write JSON if the prompt asks for it.
    if call.is_marked and (yield from reader.peek("{")):
        yield from read_json_call(reader, call)
        return
    name = yield from read_name(reader)
    if not (yield from reader.peek("(")):
        raise Mismatch
    call.set_name(name)
    yield from copy_literal(reader, call.write, PYTHON, is_call=True)
    call.end()


def _read_calls(reader: Reader, call: CallWriter) -> Reading[None]:
    yield from reader.take_space()
    if (yield from reader.peek("{")):
        yield from read_json_call(reader, call)
    else:
        yield from read_list(reader, call, read_python_call)


TOOLS = ToolParser(
    _read_calls,
    openers=("<|python_tag|>", "<|python_start|>"),
    closers=("<|python_end|>",),
    leading_starts=("[",),
)
