"""A chat's `tool_choice`, in each of OpenAI's forms."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import PlainValidator

from tokenline.errors import InvalidRequest
from tokenline.schemas.limits import MAX_TOOLS

_FUNCTION_FORM = '{"type": "function", "function": {"name": ...}}'


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["none", "auto", "required", "function"]
    # When there are any, only these may be called.
    names: tuple[str, ...] = ()

    def check_against(self, available: tuple[str, ...]) -> None:
        if not set(self.names) <= set(available) or (self.mode == "required" and not available):
            raise InvalidRequest("`tool_choice` asks for a function that is not in `tools`.", "tool_choice")

    def required_of(self, available: tuple[str, ...]) -> tuple[str, ...]:
        """The reply must be a call to one of these, if there are any."""
        return () if self.mode in ("none", "auto") else self.names or available


def _as_tool_choice(value: Any) -> ToolChoice:
    match value:
        case "none" | "auto" | "required":
            return ToolChoice(value)
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*tools]},
        }:
            return _allowed_tools(mode, tools)
        case {"type": "allowed_tools"}:
            raise ValueError("`allowed_tools` should have `mode`, which is auto or required, and `tools`")
        case {"function": {"name": str(name)}}:
            return ToolChoice("function", (name,))
    raise ValueError(f"Input should be none, auto, required, {_FUNCTION_FORM} or of the type allowed_tools")


def _allowed_tools(mode: Literal["auto", "required"], tools: list[Any]) -> ToolChoice:
    if len(tools) > MAX_TOOLS:
        raise ValueError(f"Input allows {len(tools)} tools, over the limit of {MAX_TOOLS}")
    if not tools and mode == "required":
        raise ValueError("Input requires a call, and allows no tool")
    names = tuple(dict.fromkeys(map(_function_name, tools)))
    return ToolChoice(mode, names) if names else ToolChoice("none")


def _function_name(tool: Any) -> str:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    raise ValueError(f"Each allowed tool should be {_FUNCTION_FORM}")


ToolChoiceField = Annotated[
    ToolChoice,
    PlainValidator(
        _as_tool_choice, json_schema_input_type=Literal["none", "auto", "required"] | dict[str, Any]
    ),
]
