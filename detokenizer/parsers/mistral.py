"""`[THINK]...[/THINK]`, and `[TOOL_CALLS]` before a JSON list or, in newer models, each `f[ARGS]{...}`."""

from detokenizer.parsers.calls import CallWriter, ToolParser, read_name
from detokenizer.parsers.json_calls import read_json_arguments, read_json_calls
from detokenizer.parsers.reader import Reader, Reading
from detokenizer.parsers.reasoning import ReasoningParser


def _read_calls(reader: Reader, call: CallWriter) -> Reading[None]:
    name = yield from read_name(reader)
    if not name:
        yield from read_json_calls(reader, call)
        return
    if (yield from reader.skip("[CALL_ID]")):
        yield from read_name(reader)
    if not (yield from reader.peek("{")):
        yield from reader.expect("[ARGS]")
    call.set_name(name)
    yield from read_json_arguments(reader, call)


# The first Magistral wrote <think>.
REASONING = ReasoningParser({"[THINK]": ("[/THINK]",), "<think>": ("</think>",)})
TOOLS = ToolParser(_read_calls, openers=("[TOOL_CALLS]",), inner_markers=("[CALL_ID]", "[ARGS]"))
