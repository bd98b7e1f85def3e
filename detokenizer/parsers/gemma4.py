"""`<|channel>thought ...<channel|>` and `<|tool_call>call:f{a:1,b:<|"|>x<|"|>}<tool_call|>`"""

import re

from detokenizer.parsers.calls import CallWriter, ToolParser, read_name
from detokenizer.parsers.literals import Syntax, copy_literal
from detokenizer.parsers.reader import Mismatch, Reader, Reading
from detokenizer.parsers.reasoning import ReasoningParser

_QUOTE = '<|"|>'
_SYNTAX = Syntax(
    key=re.compile(r"[^:,{}<]*"), word=re.compile(r"[^,{}\[\]<]*"), raw_quote=_QUOTE, has_bare_strings=True
)


def _read_call(reader: Reader, call: CallWriter) -> Reading[None]:
    yield from reader.take_space()
    yield from reader.expect("call:")
    call.set_name((yield from read_name(reader)))
    if not (yield from reader.peek("{")):
        raise Mismatch
    yield from copy_literal(reader, call.write, _SYNTAX)
    call.end()


REASONING = ReasoningParser({"<|channel>": ("<channel|>",)}, labels=("thought\n",))
TOOLS = ToolParser(_read_call, openers=("<|tool_call>",), closers=("<tool_call|>",), inner_markers=(_QUOTE,))
