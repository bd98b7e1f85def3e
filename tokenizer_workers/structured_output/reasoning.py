"""Where a thought begins and ends, and whether a model would begin one by itself."""

import json
from typing import Any

from tokenline.protocol.reply_formats import OutputParserConfig
from tokenline.protocol.request import Chat
from tokenline.runtime.settings import Settings

# Harmony has channels instead.
THOUGHT_MARKERS = {
    "think": (("<think>",), "</think>"),
    "mistral": (("[THINK]",), "[/THINK]"),
    "gemma4": (("<|channel>", "thought\n"), "<channel|>"),
    "granite": (("Here is my thought process:",), "Here is my response:"),
}
# These models think only when the prompt tells them to, with this text.
_INVITATIONS = {"gemma4": "<|think|>", "granite": "Here is my thought process:"}


class ReasoningHabit:
    """Any reply is parsed for a thought, but a grammar makes room for one only where the model is used to it."""

    def __init__(self, chat_template: str | dict[str, str] | None, settings: Settings) -> None:
        if settings.chat_template:
            chat_template = settings.chat_template.read_text(encoding="utf-8-sig")
        source = " ".join(chat_template.values()) if isinstance(chat_template, dict) else chat_template or ""
        self._default_options: dict[str, Any] = json.loads(settings.default_chat_template_kwargs or "{}")
        self._known_formats = {
            name
            for name, (opening, closing) in THOUGHT_MARKERS.items()
            if opening[0] in source or closing in source or name == settings.reasoning_parser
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
        return _INVITATIONS.get(config.reasoning_format or "", "") in prompt
