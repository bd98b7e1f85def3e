"""`{"name": "f", "parameters": {...}}`, maybe after `<|python_tag|>`, with `;` between calls."""

from detokenizer.parsers.calls import ToolParser
from detokenizer.parsers.json_calls import read_json_calls

TOOLS = ToolParser(
    read_json_calls,
    openers=("<|python_tag|>", "<|python_start|>"),
    closers=("<|python_end|>",),
    leading_starts=("{",),
    separators=(";", ","),
)
