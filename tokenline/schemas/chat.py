"""Conversations and tools."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationInfo, model_validator

from tokenline.errors import InvalidRequest
from tokenline.protocol.request import Chat
from tokenline.schemas.constraints import check_grammar_size
from tokenline.schemas.field_policy import HINTS_ANYWHERE, current_field_policy
from tokenline.schemas.free_form import JsonObject, arguments_text
from tokenline.schemas.generation import GenerationBody, TopLogprobs
from tokenline.schemas.limits import MAX_DOCUMENTS, MAX_MESSAGES, MAX_TOOL_CALLS, MAX_TOOLS
from tokenline.schemas.paused_gc import paused_gc
from tokenline.schemas.reading import StrictModel
from tokenline.schemas.tool_choice import ToolChoice, ToolChoiceField

# By the `type` of a content part, in chats and in the Responses API.
_MEDIA_PARTS = {
    **dict.fromkeys(["image", "image_url", "input_image", "image_embeds"], "Images"),
    **dict.fromkeys(["audio", "audio_url", "input_audio"], "Audio clips"),
    **dict.fromkeys(["video", "video_url", "input_video"], "Videos"),
    **dict.fromkeys(["file", "input_file", "document"], "Files"),
}
# For a better message, in content that is refused either way.
_MAX_PARTS_SEARCHED = 1000
# A part of either type has its text under that name.
_TEXT_PARTS = ("text", "refusal")
_PART_HINTS = HINTS_ANYWHERE | {"prompt_cache_breakpoint"}

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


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
    texts = []
    for part in content:
        # vLLM takes a bare string as a text part.
        if isinstance(part, str):
            texts.append(part)
            continue
        part_type = part.get("type") if isinstance(part, dict) else None
        if part_type not in _TEXT_PARTS or not isinstance(part.get(part_type), str):
            _check_no_media(content)
            raise ValueError('Only parts of the form {"type": "text", "text": "..."} are supported')
        if len(part) > 2:
            _ignore_other_fields(part)
        texts.append(part[part_type])
    return "\n".join(texts)


def _ignore_other_fields(part: dict[str, Any]) -> None:
    """Parts are too many to make a model of each."""
    policy = current_field_policy.get()
    if policy is None:
        return
    for name, value in part.items():
        if value is None or name in ("type", part["type"]):
            continue
        if name not in _PART_HINTS and not policy.accepts_unknown:
            raise ValueError(f"A part's `{name[:200]}` is not supported")
        policy.ignore(f"messages[].content[].{name}")


def _as_arguments(arguments: Any, info: ValidationInfo) -> Any:
    """Transformers' chats have an object, and OpenAI's its JSON text."""
    if isinstance(arguments, dict):
        return arguments_text(arguments, info)
    if not isinstance(arguments, str):
        raise ValueError("Input should be an object, or its JSON text")
    return arguments


class CalledFunction(StrictModel):
    # The OpenAI SDK adds this to replies that it has parsed.
    ignored_fields: ClassVar = frozenset({"parsed_arguments"})

    name: str
    arguments: Annotated[str, BeforeValidator(_as_arguments, json_schema_input_type=str | dict[str, Any])] = (
        "{}"
    )


class ToolCall(StrictModel):
    ignored_fields: ClassVar = frozenset({"index"})

    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Function(StrictModel):
    # Every tool is in the prompt from the start.
    hints: ClassVar = frozenset({"defer_loading"})
    # Anthropic's name for `parameters`.
    unsupported_fields: ClassVar = frozenset({"input_schema"})

    name: Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class Tool(StrictModel):
    hints: ClassVar = Function.hints
    # These belong in `function`.
    unsupported_fields: ClassVar = frozenset({"description", "parameters", "strict"})

    type: Literal["function"] = "function"
    function: Function


class ChatMessage(StrictModel):
    # SDKs send these back when a reply is appended to the conversation as it came.
    no_op_values: ClassVar = {
        "annotations": ([],),
        "tool_calls": ([],),
        "refusal": ("",),
        "images": ([],),
        "prefix": (False,),
    }
    ignored_fields: ClassVar = frozenset({"parsed"})
    hints: ClassVar = frozenset({"annotations"})
    unsupported_fields: ClassVar = frozenset({"audio", "function_call", "tools"})

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: (
        Annotated[str, BeforeValidator(_as_text, json_schema_input_type=str | list[dict[str, str]])] | None
    ) = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[ToolCall] | None = None
    reasoning_content: str | None = None
    # Templates get these two as `reasoning_content` and `content`.
    reasoning: str | None = Field(None, exclude=True)
    refusal: str | None = Field(None, exclude=True)

    @model_validator(mode="after")
    def _settle_texts(self) -> Self:
        if self.reasoning and not self.reasoning_content:
            self.reasoning_content = self.reasoning
        if self.refusal:
            self.content = f"{self.content}\n{self.refusal}" if self.content else self.refusal
        # A reply that ended within its reasoning has no content, and clients send it back so.
        if self.content is None and self.role != "assistant" and not self.tool_calls:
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

    unsupported_fields: ClassVar = frozenset({"chat_template"})

    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: JsonObject = Field(default_factory=dict)
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: ToolChoiceField = ToolChoice("auto")
    parallel_tool_calls: bool = True
    reasoning_effort: ReasoningEffort | None = None
    documents: Annotated[list[JsonObject], Field(max_length=MAX_DOCUMENTS)] | None = None

    def to_chat(self, messages: list[ChatMessage]) -> Chat:
        if self.add_generation_prompt and self.continue_final_message:
            raise InvalidRequest(
                "`continue_final_message` cannot be combined with `add_generation_prompt`.",
                "continue_final_message",
            )
        tools = tuple(tool.model_dump(exclude_none=True) for tool in self.tools)
        check_grammar_size(tools, "tools")
        choice = self.tool_choice
        available = tuple(tool.function.name for tool in self.tools)
        choice.check_against(available)
        with paused_gc():
            dumped_messages = _MESSAGE_LIST.dump_python(messages, exclude_none=True)
        return Chat(
            messages=tuple({"content": ""} | message for message in dumped_messages),
            add_generation_prompt=self.add_generation_prompt is not False and not self.continue_final_message,
            continue_final_message=self.continue_final_message,
            template_options=self._template_options(),
            tools=() if choice.mode == "none" else tools,
            required_tools=choice.required_of(available),
            single_call=choice.mode == "function" or not self.parallel_tool_calls,
            allowed_tools=() if choice.mode == "function" else choice.names,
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

    def _template_options(self) -> dict[str, Any]:
        options = dict(self.chat_template_kwargs)
        if self.documents is not None:
            options["documents"] = self.documents
        if self.reasoning_effort is not None:
            options["reasoning_effort"] = self.reasoning_effort
            options.setdefault("enable_thinking", self.reasoning_effort != "none")
        return options


class ChatFields(GenerationBody, TemplateFields):
    logprobs: bool = False
    top_logprobs: TopLogprobs | None = None

    @property
    def num_top_logprobs(self) -> int | None:
        """None when no logprobs are wanted at all."""
        if self.top_logprobs:
            return self.top_logprobs
        return 0 if self.logprobs else None
