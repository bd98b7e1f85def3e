"""Granite 3: `<|tool_call|>` before a JSON list. 3.2 marks reasoning with sentences, and 3.3 with tags."""

from detokenizer.parsers.calls import ToolParser
from detokenizer.parsers.json_calls import read_json_calls
from detokenizer.parsers.reasoning import ReasoningParser

_RESPONSE_SENTENCES = ("Here is my response:", "Here's my response:")
_RESPONSE_TAGS = ("<response>", "</response>")

REASONING = ReasoningParser(
    {
        "Here is my thought process:": _RESPONSE_SENTENCES,
        "Here's my thought process:": _RESPONSE_SENTENCES,
        "<think>": ("</think>",),
    },
    answer_wrapper=_RESPONSE_TAGS,
)
TOOLS = ToolParser(
    read_json_calls,
    openers=("<|tool_call|>", "<tool_call>"),
    closers=("</tool_call>",),
    answer_wrapper=_RESPONSE_TAGS,
)
