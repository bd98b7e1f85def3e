"""The parser for each name in `tokenline/protocol/reply_formats.py`. Any two of them work together."""

from detokenizer.parsers import (
    gemma4,
    glm,
    granite,
    harmony,
    hermes,
    json_calls,
    lfm2,
    llama3,
    mistral,
    olmo3,
    phi4_mini,
    pythonic,
    qwen3_xml,
)
from detokenizer.parsers.calls import ToolParser
from detokenizer.parsers.reasoning import ReasoningParser
from tokenline.protocol.reply_formats import JSON_TOOL_FORMAT

TOOL_PARSERS: dict[str | None, ToolParser] = {
    # With nothing that begins a call, it never reads one.
    None: ToolParser(json_calls.read_json_calls),
    JSON_TOOL_FORMAT: json_calls.TOOLS,
    "hermes": hermes.TOOLS,
    "llama3": llama3.TOOLS,
    "pythonic": pythonic.TOOLS,
    "mistral": mistral.TOOLS,
    "granite": granite.TOOLS,
    "qwen3_xml": qwen3_xml.TOOLS,
    "harmony": harmony.TOOLS,
    "gemma4": gemma4.TOOLS,
    "glm": glm.TOOLS,
    "olmo3": olmo3.TOOLS,
    "lfm2": lfm2.TOOLS,
    "phi4_mini": phi4_mini.TOOLS,
}

REASONING_PARSERS: dict[str | None, ReasoningParser] = {
    None: ReasoningParser(),
    "think": hermes.REASONING,
    "mistral": mistral.REASONING,
    "harmony": harmony.REASONING,
    "gemma4": gemma4.REASONING,
    "granite": granite.REASONING,
}
