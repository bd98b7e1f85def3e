"""`<think>...</think>` and `<tool_call>{"name": "f", "arguments": {...}}</tool_call>`"""

from detokenizer.parsers.calls import ToolParser
from detokenizer.parsers.json_calls import read_json_calls
from detokenizer.parsers.reasoning import ReasoningParser

REASONING = ReasoningParser({"<think>": ("</think>",)})
TOOLS = ToolParser(read_json_calls, openers=("<tool_call>",), closers=("</tool_call>",))
