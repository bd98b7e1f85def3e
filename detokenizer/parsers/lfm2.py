"""`<|tool_call_start|>[f(a=1)]<|tool_call_end|>`"""

from detokenizer.parsers import olmo3
from detokenizer.parsers.calls import ToolParser

TOOLS = ToolParser(olmo3.read_calls, openers=("<|tool_call_start|>",), closers=("<|tool_call_end|>",))
