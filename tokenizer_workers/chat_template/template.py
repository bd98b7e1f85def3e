"""One Jinja template, run by Transformers."""

import json
import string
from dataclasses import dataclass, field
from datetime import date
from typing import Any

from tokenizer_workers.chat_template.traits import Message, Tool

# Transformers passes only plain data to a template, so its clock is replaced in the template's own language.
# Jinja drops the newline at the end.
_PINNED_CLOCK = (
    "{% macro strftime_now(format) %}{% for piece in format.split('%%') %}"
    "{% set date = namespace(text=piece) %}"
    "{% for code, value in DIRECTIVES.items() if code in piece %}"
    "{% set date.text = date.text.replace(code, value) %}{% endfor %}"
    "{{ '' if loop.first else '%' }}{{ date.text }}{% endfor %}{% endmacro %}\n"
)


class Refusal(Exception):
    """A template is the model's code, and may raise anything at a conversation it dislikes."""


@dataclass(frozen=True)
class TemplateInput:
    messages: list[Message]
    tools: list[Tool] | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class Template:
    def __init__(self, tokenizer: Any, source: str, today: date | None) -> None:
        self.source = source
        self.reads_clock = "strftime_now" in source
        self._tokenizer = tokenizer
        self._runnable_source = _pinned_clock(today) + source if today and self.reads_clock else source

    def render(self, given: TemplateInput) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                given.messages,
                chat_template=self._runnable_source,
                tools=given.tools,
                tokenize=False,
                add_generation_prompt=given.add_generation_prompt,
                continue_final_message=given.continue_final_message,
                **given.variables,
            )
        except MemoryError:
            raise
        except Exception as error:
            raise Refusal(str(error)) from error
        return text


def _pinned_clock(today: date) -> str:
    codes = [f"%{flag}{letter}" for flag in ("", "-", "_") for letter in string.ascii_letters]
    return _PINNED_CLOCK.replace("DIRECTIVES", json.dumps({code: today.strftime(code) for code in codes}))
