"""The body of POST /v1/responses, translated to a chat."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field

from gateway.api.responses.items import SETTINGS_ITEMS, Item, Message, with_items
from gateway.api.responses.nested_fields import parse_at
from gateway.api.responses.tools import chat_tool_choice, chat_tools
from tokenline.errors import InvalidRequest, UnsupportedParameter
from tokenline.schemas.chat import ChatMessage
from tokenline.schemas.field_policy import report_ignored
from tokenline.schemas.free_form import JsonObject, JsonValue
from tokenline.schemas.limits import (
    MAX_CONVERSATION_CHARACTERS,
    MAX_IGNORED_FIELDS,
    MAX_INPUT_ITEMS,
    MAX_METADATA_ENTRIES,
    MAX_TOOLS,
)
from tokenline.schemas.native import NativeBody
from tokenline.schemas.reading import StrictModel, parse_translated

MAX_SETTINGS_ITEMS = 1024

# By the native name of each field.
_DIALECT_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}
_ECHOED_FIELDS = {
    "instructions",
    "previous_response_id",
    "max_output_tokens",
    "tools",
    "tool_choice",
    "text",
    "metadata",
    "store",
}
_LOGPROBS = "message.output_text.logprobs"


class Text(StrictModel):
    hints: ClassVar = frozenset({"verbosity"})

    format: JsonObject = Field(default_factory=lambda: {"type": "text"})


class Reasoning(StrictModel):
    # The reasoning itself is returned, and the template decides which earlier turns keep theirs.
    hints: ClassVar = frozenset({"summary", "generate_summary", "context", "mode", "experimental"})

    effort: str | None = None


class ResponseStreamOptions(StrictModel):
    hints: ClassVar = frozenset({"include_obfuscation"})


class _AdditionalTools(StrictModel):
    ignored_fields: ClassVar = frozenset({"type", "id", "role"})

    tools: Annotated[list[JsonObject], Field(max_length=MAX_TOOLS)]


class _ConfigurationUpdate(StrictModel):
    ignored_fields: ClassVar = frozenset({"type", "id"})
    unsupported_fields: ClassVar = frozenset({"tools"})

    reasoning: Reasoning | None = None
    text: Text | None = None


class ResponseBody(StrictModel):
    """Fields that mean the same as in a chat are left for the chat's body to check."""

    model_config = ConfigDict(extra="allow")
    no_op_values: ClassVar = {"top_logprobs": (0,), "context_management": ([],)}
    hints: ClassVar = frozenset(
        {
            "access_programs",
            "background_options",
            "client_metadata",
            "image",
            "include_obfuscation",
            # It counts only the calls to built-in tools, and there are none.
            "max_tool_calls",
            "prompt_cache_options",
            "prompt_cache_retention",
            "storage_routing",
        }
    )
    unsupported_fields: ClassVar = frozenset(
        {"context_management", "conversation", "moderation", "prompt"}
        # Native fields that would give more than the one output that a response has, or another kind.
        | {"n", "messages", "echo", "logprobs", "top_logprobs", "prompt_logprobs", "return_token_ids"}
    )

    input: Any
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: int | None = None
    tools: Annotated[list[JsonObject], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: JsonValue = "auto"
    text: Text = Text()
    metadata: Annotated[dict[str, str], Field(max_length=MAX_METADATA_ENTRIES)] = Field(default_factory=dict)
    store: bool = True
    stream: bool = False
    stream_options: ResponseStreamOptions = ResponseStreamOptions()
    reasoning: Reasoning = Reasoning()
    include: Annotated[list[str], Field(max_length=MAX_IGNORED_FIELDS)] = Field(default_factory=list)
    truncation: Literal["auto", "disabled"] = "disabled"

    def conversation(self, history: list[Message]) -> list[Message]:
        return with_items(history, self.input_items())

    def input_items(self) -> list[Item]:
        if isinstance(self.input, str):
            return [{"role": "user", "content": self.input}]
        if isinstance(self.input, list) and len(self.input) > MAX_INPUT_ITEMS:
            raise InvalidRequest(
                f"`input` has {len(self.input)} items, over the limit of {MAX_INPUT_ITEMS}.", "input"
            )
        if not isinstance(self.input, list) or not all(isinstance(item, dict) for item in self.input):
            raise InvalidRequest("`input` must be text or a list of items.", "input")
        return self.input

    def with_input(self, items: list[Item]) -> Self:
        """A copy with these items, and with the tools and settings that some of them carry."""
        tools, reasoning, text = list(self.tools), self.reasoning, self.text
        settings = {index: item for index, item in enumerate(items) if item.get("type") in SETTINGS_ITEMS}
        if len(settings) > MAX_SETTINGS_ITEMS:
            raise InvalidRequest(
                f"`input` changes tools or settings more than {MAX_SETTINGS_ITEMS} times.", "input"
            )
        for index, item in settings.items():
            if item["type"] == "additional_tools":
                tools += parse_at(f"input[{index}]", _AdditionalTools, item).tools
                if len(tools) > MAX_TOOLS:
                    raise InvalidRequest(f"`input` takes `tools` over the limit of {MAX_TOOLS}.", "input")
            else:
                update = parse_at(f"input[{index}]", _ConfigurationUpdate, item)
                reasoning, text = update.reasoning or reasoning, update.text or text
        return self.model_copy(update={"input": items, "tools": tools, "reasoning": reasoning, "text": text})

    def to_native(self, conversation: list[Message]) -> NativeBody:
        passed_through = self.model_extra or {}
        self._check_options()
        translated = self._translated_fields(conversation)
        if misnamed := translated.keys() & passed_through.keys():
            name = min(misnamed)
            raise UnsupportedParameter(f"`{name}` is called `{_DIALECT_NAMES[name]}` here.", name)
        native = parse_translated(NativeBody, passed_through | translated, _DIALECT_NAMES)
        if sum(map(_count_characters, native.messages or ())) > MAX_CONVERSATION_CHARACTERS:
            raise InvalidRequest(
                f"`input` takes the conversation over the limit of {MAX_CONVERSATION_CHARACTERS} characters.",
                "input",
            )
        return native

    def echoed_fields(self, native: NativeBody) -> dict[str, Any]:
        """What every view of the response repeats of its request."""
        echoed = self.model_dump(include=_ECHOED_FIELDS)
        echoed["tools"] = [tool | {"type": tool.get("type") or "function"} for tool in self.tools]
        if self.reasoning.effort:
            echoed["reasoning"] = {"effort": self.reasoning.effort}
        for name in ("temperature", "top_p"):
            if name in native.model_fields_set:
                echoed[name] = getattr(native, name)
        echoed["background"] = native.background
        echoed["parallel_tool_calls"] = native.parallel_tool_calls
        return echoed

    def _check_options(self) -> None:
        """Refuses those that would change the result, and names those that are only hints."""
        for name in self.model_extra or ():
            if name in self.unsupported_fields:
                raise UnsupportedParameter(f"`{name}` is not supported.", name)
        if _LOGPROBS in self.include:
            raise UnsupportedParameter(
                f"`include`: {_LOGPROBS} is not supported. /v1/chat/completions gives logprobs.", "include"
            )
        for value in self.include:
            report_ignored(f"include.{value}")
        if self.truncation == "auto":
            # A conversation that does not fit is still refused, so no reply is made from part of one.
            report_ignored("truncation")

    def _translated_fields(self, conversation: list[Message]) -> dict[str, Any]:
        messages = conversation
        if self.instructions:
            messages = [{"role": "system", "content": self.instructions}, *conversation]
        response_format = self.text.format
        if response_format.get("type") == "json_schema":
            response_format = _nest_under("json_schema", response_format)
        return {
            "messages": messages,
            "max_tokens": self.max_output_tokens,
            "tools": chat_tools(self.tools),
            "tool_choice": chat_tool_choice(self.tool_choice, self.tools),
            "reasoning_effort": self.reasoning.effort,
            "response_format": response_format,
        }


def _count_characters(message: ChatMessage) -> int:
    count = (
        len(message.content or "") + len(message.reasoning_content or "") + len(message.tool_call_id or "")
    )
    for call in message.tool_calls or ():
        count += len(call.id or "") + len(call.function.name) + len(call.function.arguments)
    return count


def _nest_under(key: str, flat: dict[str, Any]) -> dict[str, Any]:
    """Responses has an object's fields beside its `type`, where a chat has them one level down."""
    return {"type": flat.get("type"), key: {name: value for name, value in flat.items() if name != "type"}}
