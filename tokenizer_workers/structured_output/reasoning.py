"""Where a thought begins and ends, and whether a model would begin one by itself."""

import json
from dataclasses import dataclass
from typing import Any

from tokenline.protocol.reply_formats import OutputParserConfig
from tokenline.protocol.request import Chat
from tokenline.runtime.settings import Settings


@dataclass(frozen=True)
class Thought:
    opening: str
    closings: tuple[str, ...]
    # Follows the opening.
    label: str = ""


_THINK = Thought("<think>", ("</think>",))
_GRANITE_CLOSINGS = ("Here is my response:", "Here's my response:")
# All that each format's parser takes for a thought, with the usual form first. Harmony has channels instead.
THOUGHTS = {
    "think": (_THINK,),
    "mistral": (Thought("[THINK]", ("[/THINK]",)), _THINK),
    "gemma4": (Thought("<|channel>", ("<channel|>",), label="thought\n"),),
    "granite": (
        Thought("Here is my thought process:", _GRANITE_CLOSINGS),
        Thought("Here's my thought process:", _GRANITE_CLOSINGS),
        _THINK,
    ),
}
# These models think only when the prompt tells them to, with this text.
_INVITATIONS = {"gemma4": ("<|think|>",), "granite": ("Here is my thought process:", "<think>")}


class ReasoningHabit:
    """Any reply is parsed for a thought, but a grammar makes room only for one that the model is used to."""

    def __init__(self, chat_template: str | dict[str, str] | None, settings: Settings) -> None:
        if settings.chat_template:
            chat_template = settings.chat_template.read_text(encoding="utf-8-sig")
        source = " ".join(chat_template.values()) if isinstance(chat_template, dict) else chat_template or ""
        self._default_options: dict[str, Any] = json.loads(settings.default_chat_template_kwargs or "{}")
        self._known_formats = {
            name
            for name, thoughts in THOUGHTS.items()
            if name == settings.reasoning_parser
            or any(thought.opening in source or thought.closings[0] in source for thought in thoughts)
        }

    def may_reason(self, config: OutputParserConfig, chat: Chat, prompt: str) -> bool:
        if config.starts_in_reasoning or config.reasoning_format == "harmony":
            return True
        if config.reasoning_format not in self._known_formats:
            return False
        options = self._default_options | chat.template_options
        switch = options.get("enable_thinking", options.get("thinking"))
        if isinstance(switch, bool):
            return switch
        if options.get("reasoning_effort") == "none":
            return False
        return any(text in prompt for text in _INVITATIONS.get(config.reasoning_format or "", [""]))
