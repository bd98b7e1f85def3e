"""Anthropic's `tools` and `tool_choice`, translated to a chat's."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from tokenline.errors import UnsupportedParameter
from tokenline.schemas.field_policy import report_ignored
from tokenline.schemas.free_form import JsonObject
from tokenline.schemas.reading import StrictModel


class ToolDefinition(StrictModel):
    """A tool of any type but `custom` is one that Anthropic defines. It is left out of the prompt."""

    hints: ClassVar = frozenset(
        {"allowed_callers", "defer_loading", "eager_input_streaming", "input_examples"}
    )

    type: str = "custom"
    name: Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")] | None = None
    description: str | None = None
    input_schema: JsonObject | None = None
    strict: bool | None = None

    @model_validator(mode="wrap")
    @classmethod
    def _read_by_type(cls, content: Any, validate: Any) -> Any:
        if isinstance(content, dict) and content.get("type") == "function":
            raise ValueError("A tool has `name` and `input_schema` here, and no `function`")
        if isinstance(content, dict) and content.get("type") not in (None, "custom"):
            # Each type has options of its own.
            return validate({"type": content["type"], "name": content.get("name")})
        tool = validate(content)
        if tool.name is None or tool.input_schema is None:
            raise ValueError("A tool needs `name` and `input_schema`")
        return tool

    def to_function(self) -> dict[str, Any]:
        function = {
            "name": self.name,
            "description": self.description,
            "parameters": self.input_schema,
            "strict": self.strict,
        }
        return {"type": "function", "function": function}


class ToolUseChoice(StrictModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _names_its_tool(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise ValueError("`name` goes with the type `tool`, and only that")
        return self


def chat_tool_fields(tools: list[ToolDefinition], choice: ToolUseChoice) -> dict[str, Any]:
    functions = [tool.to_function() for tool in tools if tool.type == "custom"]
    built_in_tools = [tool for tool in tools if tool.type != "custom"]
    for tool in built_in_tools:
        if (choice.type == "any" and not functions) or (choice.name and choice.name == tool.name):
            raise UnsupportedParameter(
                f"`tool_choice` asks for a tool of type `{tool.type[:60]}`. Only custom tools are supported.",
                "tool_choice",
            )
        report_ignored(f"tools[].{tool.type}")
    modes = {
        "auto": "auto",
        "none": "none",
        "any": "required",
        "tool": {"type": "function", "function": {"name": choice.name}},
    }
    return {
        "tools": functions,
        "tool_choice": modes[choice.type],
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
    }
