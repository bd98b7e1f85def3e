"""Conversations and tools."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tokenline.errors import InvalidRequest
from tokenline.protocol.request import Chat
from tokenline.schemas.constraints import check_size
from tokenline.schemas.generation import GenerationBody, TopLogprobs
from tokenline.schemas.reading import JsonObject, Strict


def _as_text(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        if not isinstance(part, dict) or part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise ValueError('Only parts of the form {"type": "text", "text": "..."} are supported')
    return "\n".join(part["text"] for part in content)


class CalledFunction(Strict):
    # The OpenAI SDK adds this to replies that it has parsed.
    notes: ClassVar = frozenset({"parsed_arguments"})

    name: str
    arguments: str = "{}"


class ToolCall(Strict):
    notes: ClassVar = frozenset({"index"})

    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Function(Strict):
    name: Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class Tool(Strict):
    type: Literal["function"] = "function"
    function: Function


_ToolChoice = Literal["none", "auto", "required"] | dict[str, Any]


def _as_choice(value: Any) -> Any:
    """A function's name comes back in a tuple, where it cannot be taken for a mode."""
    match value:
        case "none" | "auto" | "required":
            return value
        case {"function": {"name": str(name)}}:
            return (name,)
    raise ValueError(
        'Input should be none, auto, required or {"type": "function", "function": {"name": ...}}'
    )


class ChatMessage(Strict):
    # SDKs send these back when a reply is appended to the conversation as it came.
    neutral: ClassVar = {"annotations": ([],), "tool_calls": ([],), "refusal": ("",)}
    notes: ClassVar = frozenset({"parsed"})

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: (
        Annotated[str, BeforeValidator(_as_text, json_schema_input_type=str | list[dict[str, str]])] | None
    ) = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[ToolCall] | None = None
    reasoning_content: str | None = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and not self.tool_calls:
            raise ValueError("`content` is required")
        return self


Messages = Annotated[list[ChatMessage], Field(min_length=1, max_length=10_000)]


class TemplateFields(Strict):
    """All that decides how a conversation is rendered."""

    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: JsonObject = Field(default_factory=dict)
    tools: Annotated[list[Tool], Field(max_length=512)] = Field(default_factory=list)
    tool_choice: Annotated[
        str | tuple[str], BeforeValidator(_as_choice, json_schema_input_type=_ToolChoice)
    ] = "auto"
    parallel_tool_calls: bool = True

    def chat(self, messages: list[ChatMessage]) -> Chat:
        if self.add_generation_prompt and self.continue_final_message:
            raise InvalidRequest(
                "`continue_final_message` cannot be combined with `add_generation_prompt`.",
                "continue_final_message",
            )
        tools = tuple(tool.model_dump(exclude_none=True) for tool in self.tools)
        check_size(tools, "tools")
        names, named = tuple(tool.function.name for tool in self.tools), isinstance(self.tool_choice, tuple)
        required = tuple(self.tool_choice) if named else names if self.tool_choice == "required" else ()
        if self.tool_choice not in ("none", "auto") and not (required and set(required) <= set(names)):
            raise InvalidRequest("`tool_choice` asks for a function that is not in `tools`.", "tool_choice")
        return Chat(
            messages=tuple({"content": ""} | message.model_dump(exclude_none=True) for message in messages),
            add_generation_prompt=self.add_generation_prompt is not False and not self.continue_final_message,
            continue_final_message=self.continue_final_message,
            template_options=self.chat_template_kwargs,
            tools=() if self.tool_choice == "none" else tools,
            required_tools=required,
            single_call=named or not self.parallel_tool_calls,
        )

    def chat_if_given(self, messages: list[ChatMessage] | None, has_prompt: bool) -> Chat | None:
        """For a body that takes `prompt` or `messages`."""
        if has_prompt == (messages is not None):
            raise InvalidRequest("Give either `prompt` or `messages`.", "prompt")
        if messages is not None:
            return self.chat(messages)
        for name in sorted(self.model_fields_set & TemplateFields.model_fields.keys()):
            raise InvalidRequest(f"`{name}` needs `messages`.", name)
        return None


class ChatFields(GenerationBody, TemplateFields):
    logprobs: bool = False
    top_logprobs: TopLogprobs | None = None

    @property
    def alternatives(self) -> int | None:
        return (self.top_logprobs or 0) if self.logprobs or self.top_logprobs else None
