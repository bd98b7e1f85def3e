"""Conversations and tools."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, TypeAdapter, model_validator

from tokenline.errors import InvalidRequest
from tokenline.protocol.request import Chat
from tokenline.schemas.constraints import check_grammar_size
from tokenline.schemas.free_form import JsonObject
from tokenline.schemas.generation import GenerationBody, TopLogprobs
from tokenline.schemas.limits import MAX_MESSAGES, MAX_TOOL_CALLS, MAX_TOOLS
from tokenline.schemas.paused_gc import paused_gc
from tokenline.schemas.reading import StrictModel

# By the `type` of a content part, in chats and in the Responses API.
_MEDIA_PARTS = {
    **dict.fromkeys(["image", "image_url", "input_image", "image_embeds"], "Images"),
    **dict.fromkeys(["audio", "audio_url", "input_audio"], "Audio clips"),
    **dict.fromkeys(["video", "video_url", "input_video"], "Videos"),
    **dict.fromkeys(["file", "input_file", "document"], "Files"),
}
# For a better message, in content that is refused either way.
_MAX_PARTS_SEARCHED = 1000


def _check_no_media(parts: list[Any]) -> None:
    for index, part in enumerate(parts[:_MAX_PARTS_SEARCHED]):
        part_type = part.get("type") if isinstance(part, dict) else None
        if isinstance(part_type, str) and part_type in _MEDIA_PARTS:
            raise ValueError(
                f"{_MEDIA_PARTS[part_type]} are not supported, and part {index} is of type `{part_type}`. "
                "Tokenline takes only text, even for a multimodal model"
            )


def _as_text(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        if not isinstance(part, dict) or part.get("type") != "text" or not isinstance(part.get("text"), str):
            _check_no_media(content)
            raise ValueError('Only parts of the form {"type": "text", "text": "..."} are supported')
    return "\n".join(part["text"] for part in content)


class CalledFunction(StrictModel):
    # The OpenAI SDK adds this to replies that it has parsed.
    ignored_fields: ClassVar = frozenset({"parsed_arguments"})

    name: str
    arguments: str = "{}"


class ToolCall(StrictModel):
    ignored_fields: ClassVar = frozenset({"index"})

    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Function(StrictModel):
    name: Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class Tool(StrictModel):
    type: Literal["function"] = "function"
    function: Function


_ToolChoice = Literal["none", "auto", "required"] | dict[str, Any]


def _as_tool_choice(value: Any) -> Any:
    """A function's name comes back in a tuple, where it cannot be taken for a mode."""
    match value:
        case "none" | "auto" | "required":
            return value
        case {"function": {"name": str(name)}}:
            return (name,)
    raise ValueError(
        'Input should be none, auto, required or {"type": "function", "function": {"name": ...}}'
    )


class ChatMessage(StrictModel):
    # SDKs send these back when a reply is appended to the conversation as it came.
    no_op_values: ClassVar = {"annotations": ([],), "tool_calls": ([],), "refusal": ("",)}
    ignored_fields: ClassVar = frozenset({"parsed"})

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


def _check_counts(messages: Any) -> Any:
    """Before any message is validated."""
    if not isinstance(messages, list):
        return messages
    if len(messages) > MAX_MESSAGES:
        raise ValueError(f"Input has {len(messages)} messages, over the limit of {MAX_MESSAGES}")
    call_lists = (message.get("tool_calls") for message in messages if isinstance(message, dict))
    num_calls = sum(len(calls) for calls in call_lists if isinstance(calls, list))
    if num_calls > MAX_TOOL_CALLS:
        raise ValueError(f"Input has {num_calls} tool calls in all, over the limit of {MAX_TOOL_CALLS}")
    return messages


Messages = Annotated[
    list[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES), BeforeValidator(_check_counts)
]

_MESSAGE_LIST = TypeAdapter(list[ChatMessage])


class TemplateFields(StrictModel):
    """All that decides how a conversation is rendered."""

    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: JsonObject = Field(default_factory=dict)
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: Annotated[
        str | tuple[str], BeforeValidator(_as_tool_choice, json_schema_input_type=_ToolChoice)
    ] = "auto"
    parallel_tool_calls: bool = True

    def to_chat(self, messages: list[ChatMessage]) -> Chat:
        if self.add_generation_prompt and self.continue_final_message:
            raise InvalidRequest(
                "`continue_final_message` cannot be combined with `add_generation_prompt`.",
                "continue_final_message",
            )
        tools = tuple(tool.model_dump(exclude_none=True) for tool in self.tools)
        check_grammar_size(tools, "tools")
        names_one_function = isinstance(self.tool_choice, tuple)
        with paused_gc():
            dumped_messages = _MESSAGE_LIST.dump_python(messages, exclude_none=True)
        return Chat(
            messages=tuple({"content": ""} | message for message in dumped_messages),
            add_generation_prompt=self.add_generation_prompt is not False and not self.continue_final_message,
            continue_final_message=self.continue_final_message,
            template_options=self.chat_template_kwargs,
            tools=() if self.tool_choice == "none" else tools,
            required_tools=self._required_tools(),
            single_call=names_one_function or not self.parallel_tool_calls,
        )

    def to_chat_if_given(self, messages: list[ChatMessage] | None, has_prompt: bool) -> Chat | None:
        """For a body that takes `prompt` or `messages`."""
        if has_prompt == (messages is not None):
            raise InvalidRequest("Give either `prompt` or `messages`.", "prompt")
        if messages is not None:
            return self.to_chat(messages)
        if template_fields := self.model_fields_set & TemplateFields.model_fields.keys():
            name = min(template_fields)
            raise InvalidRequest(f"`{name}` needs `messages`.", name)
        return None

    def _required_tools(self) -> tuple[str, ...]:
        """The reply must be a call to one of these, if there are any."""
        if self.tool_choice in ("none", "auto"):
            return ()
        available = tuple(tool.function.name for tool in self.tools)
        required = self.tool_choice if isinstance(self.tool_choice, tuple) else available
        if not required or not set(required) <= set(available):
            raise InvalidRequest("`tool_choice` asks for a function that is not in `tools`.", "tool_choice")
        return required


class ChatFields(GenerationBody, TemplateFields):
    logprobs: bool = False
    top_logprobs: TopLogprobs | None = None

    @property
    def num_top_logprobs(self) -> int | None:
        """None when no logprobs are wanted at all."""
        if self.top_logprobs:
            return self.top_logprobs
        return 0 if self.logprobs else None
