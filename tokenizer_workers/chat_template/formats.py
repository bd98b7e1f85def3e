"""Recognises the forms of tool calls and of reasoning that a template's model writes."""

import re
from collections.abc import Container

from tokenline.protocol.request import Chat

# How a template writes an earlier call of the function NAME. The first that is found wins.
_WRITTEN_CALLS = {
    "qwen3_xml": r"<function=NAME>\s*<parameter=",
    "glm": r"<tool_call>NAME\s*<arg_key>",
    "harmony": r"to=functions\.NAME",
    "gemma4": r"<\|tool_call>call:NAME",
    "lfm2": r"<\|tool_call_start\|>\[NAME\(",
    "olmo3": r"<function_calls>\s*NAME\(",
    "mistral": r"\[TOOL_CALLS\].{0,40}NAME",
    "phi4_mini": r"functools\[.{0,40}NAME|NAME[^<]*<\|/tool_call\|>",
    "granite": r"<\|tool_call\|>\s*[\[{].{0,40}NAME",
    "hermes": r"<tool_call>\s*\{[^<]*NAME",
    "pythonic": r"\[NAME\(",
    "llama3": r'\{"name": "NAME", "parameters": \{"ARGUMENT',
}
# Failing that, what its source mentions. Several formats use Hermes's tag around something else.
_MENTIONS = (
    ("qwen3_xml", ("<function=", "<parameter=")),
    (None, ("<function=",)),
    (None, ("invoke name=",)),
    ("glm", ("<arg_key>",)),
    ("harmony", ("<|channel|>",)),
    ("gemma4", ("<|tool_call>",)),
    ("lfm2", ("<|tool_call_start|>",)),
    ("lfm2", ("<|tool_list_start|>",)),
    ("lfm2", ("List of tools: [",)),
    ("olmo3", ("<function_calls>",)),
    ("phi4_mini", ("<|/tool|>",)),
    ("phi4_mini", ("functools[",)),
    ("granite", ("<|tool_call|>",)),
    ("hermes", ("<tool_call>",)),
    ("mistral", ("[TOOL_CALLS]",)),
    ("pythonic", ("[func_name1(",)),
    ("llama3", ("ipython",)),
)
# What opens the reasoning, and what closes it.
_REASONING_MARKERS = {
    "harmony": ("<|channel|>analysis<|message|>", "<|end|>"),
    "gemma4": ("<|channel>thought", "<channel|>"),
    "mistral": ("[THINK]", "[/THINK]"),
    "granite": ("Here is my thought process:", "Here is my response:"),
    "think": ("<think>", "</think>"),
}


def find_tool_format(source: str, prompt_with_call: str, function: str, argument: str) -> str | None:
    for tool_format, pattern in _WRITTEN_CALLS.items():
        if re.search(pattern.replace("NAME", function).replace("ARGUMENT", argument), prompt_with_call, re.S):
            return tool_format
    return next((name for name, texts in _MENTIONS if all(text in source for text in texts)), None)


def find_reasoning_format(source: str, tool_format: str | None, added_tokens: Container[str]) -> str:
    """Many models think though their templates never say so, so there is always a format."""
    if tool_format in ("harmony", "gemma4"):
        return tool_format
    if "<|channel|>" in source:
        return "harmony"
    if "<think>" in source and "<response>" in source:
        return "granite"
    for name, (opening, _) in _REASONING_MARKERS.items():
        if opening in source:
            return name
    return "mistral" if "[THINK]" in added_tokens and "<think>" not in added_tokens else "think"


def starts_in_reasoning(reasoning_format: str, chat: Chat, prompt: str) -> bool:
    """Only the assistant's own turn counts, since any other message may mention a marker."""
    begun = _begun_reply(chat)
    # Granite 3.3 has the usual tags, and 3.2 its sentences.
    names = ("granite", "think") if reasoning_format == "granite" else (reasoning_format,)
    return any(_is_open(*_REASONING_MARKERS[name], begun, prompt) for name in names)


def is_past_reasoning(reasoning_format: str, chat: Chat, prompt: str) -> bool:
    """Whether the prompt has closed the reasoning or begun the answer, given that it leaves none open."""
    if reasoning_format == "harmony":
        return chat.continue_final_message
    # Gemma may open another thought after the empty one with which its template turns thinking off.
    if reasoning_format != "gemma4" and prompt.rstrip().endswith(_REASONING_MARKERS[reasoning_format][1]):
        return True
    return bool(_begun_reply(chat))


def _begun_reply(chat: Chat) -> str:
    final = chat.messages[-1]
    return (
        str(final["content"]).strip() if chat.continue_final_message and final["role"] == "assistant" else ""
    )


def _is_open(opening: str, closing: str, begun: str, prompt: str) -> bool:
    if opening in begun or closing in begun:
        return begun.rfind(opening) > begun.rfind(closing)
    return prompt.rstrip().removesuffix(begun).rstrip().endswith(opening)
