"""Translates `enable_thinking` and `reasoning_effort` into the variables and values that a template knows."""

from dataclasses import dataclass
from typing import Any

from tokenizer_workers.chat_template.adapting import adapt
from tokenizer_workers.chat_template.template import Refusal, Template
from tokenizer_workers.chat_template.traits import Traits
from tokenline.protocol.request import Chat

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# Its template prints any word, but the models know only these.
_HARMONY_EFFORTS = ("low", "medium", "high")
_SAMPLE = Chat(({"role": "user", "content": "Hello"},))


@dataclass(frozen=True)
class ThinkingControls:
    # Those that the template takes.
    efforts: tuple[str, ...]
    # What stands for `enable_thinking`, in a template that does not read it.
    when_on: dict[str, Any]
    when_off: dict[str, Any]

    def translate(self, variables: dict[str, Any]) -> dict[str, Any]:
        switch = variables.get("enable_thinking")
        if isinstance(switch, bool):
            variables = (self.when_on if switch else self.when_off) | variables
        effort = variables.get("reasoning_effort")
        if effort not in _EFFORTS or effort in self.efforts:
            return variables
        if not self.efforts:
            return {name: value for name, value in variables.items() if name != "reasoning_effort"}
        return variables | {"reasoning_effort": self._nearest(effort)}

    def _nearest(self, effort: str) -> str:
        """A tie goes to the greater, and a little effort never becomes none."""
        candidates = [known for known in reversed(self.efforts) if known != "none"] or ["none"]
        return min(candidates, key=lambda known: abs(_EFFORTS.index(known) - _EFFORTS.index(effort)))


def probe_thinking(template: Template, traits: Traits, reasoning_format: str) -> ThinkingControls:
    def render(**variables: Any) -> str | None:
        try:
            return template.render(adapt(_SAMPLE, traits, variables))
        except Refusal:
            return None

    candidates = _HARMONY_EFFORTS if reasoning_format == "harmony" else _EFFORTS
    efforts = tuple(effort for effort in candidates if render(reasoning_effort=effort) is not None)
    if render(enable_thinking=True) == render(enable_thinking=False):
        if render(thinking=True) != render(thinking=False):
            return ThinkingControls(efforts, {"thinking": True}, {"thinking": False})
        if "none" in efforts and render() == render(reasoning_effort="none") != render(
            reasoning_effort="high"
        ):
            return ThinkingControls(efforts, {"reasoning_effort": "high"}, {})
    return ThinkingControls(efforts, {}, {})
