"""`<function_calls>f(a=1)</function_calls>`, with a line for each call."""

from detokenizer.parsers.calls import CallWriter, ToolParser, read_list
from detokenizer.parsers.pythonic import read_python_call
from detokenizer.parsers.reader import Reader, Reading


def read_calls(reader: Reader, call: CallWriter) -> Reading[None]:
    yield from reader.take_space()
    if (yield from reader.peek("[")):
        yield from read_list(reader, call, read_python_call)
        return
    while True:
        yield from read_python_call(reader, call)
        yield from reader.skip(",")
        yield from reader.take_space()
        if (yield from reader.next_character()) in ("<", ""):
            return


TOOLS = ToolParser(read_calls, openers=("<function_calls>",), closers=("</function_calls>",))
