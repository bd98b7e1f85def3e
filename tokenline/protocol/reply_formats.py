"""The names of the forms in which models write reasoning and tool calls, and how a job's reply is parsed.

The tokenizer chooses them from the chat template, and the detokenizer has a parser for each. They are stored
in Redis, so a name never changes.
"""

from dataclasses import dataclass, field
from typing import Any

# Each with the names that vLLM's --tool-call-parser has for it.
TOOL_FORMATS = {
    "hermes": ("granite4", "qwen3_json"),
    "llama3": ("llama3_json", "llama4_json"),
    "pythonic": ("llama4_pythonic",),
    "mistral": (),
    "granite": (),
    "qwen3_xml": ("qwen3_coder",),
    "harmony": ("openai",),
    "gemma4": (),
    "glm": ("glm45", "glm47"),
    "olmo3": (),
    "lfm2": (),
    "phi4_mini": ("phi4_mini_json",),
}
# No model's own: a bare call, or a list of them, as a grammar can force on any model.
JSON_TOOL_FORMAT = "json"
# Their values are written without types, so the parser needs the tools' schemas.
UNTYPED_TOOL_FORMATS = frozenset({"qwen3_xml", "glm"})

# Each with the names that vLLM's --reasoning-parser has for it.
REASONING_FORMATS = {
    "think": ("deepseek_r1", "qwen3", "glm45", "glm47", "olmo3", "nemotron_v3"),
    "mistral": (),
    "harmony": ("openai_gptoss",),
    "gemma4": (),
    "granite": (),
}


@dataclass(frozen=True)
class OutputParserConfig:
    """How to find reasoning and tool calls in a chat reply. The defaults are what stored format 1 means."""

    # The prompt has already opened the reasoning.
    starts_in_reasoning: bool = False
    tool_format: str | None = None
    tool_names: tuple[str, ...] = ()
    single_call: bool = False
    # None if the reply cannot have reasoning, whatever it begins with.
    reasoning_format: str | None = "think"
    # Each tool's `parameters`, by its name. Only for the untyped formats.
    tool_parameters: dict[str, dict[str, Any]] = field(default_factory=dict)
    # A grammar allows either calls or one answer of a given form, so a marker inside the answer is only text.
    has_constrained_answer: bool = False
    # A grammar allows only calls: in `tool_format`, or as bare JSON.
    is_call_forced: bool = False
    # The reply goes on from the middle of a message, so a space that it begins with is part of the text.
    continues_message: bool = False
