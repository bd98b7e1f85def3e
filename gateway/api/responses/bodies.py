"""The body of POST /v1/responses, translated to a chat."""

from typing import Annotated, Any, ClassVar

from pydantic import ConfigDict, Field

from gateway.api.responses.items import Message, with_items
from tokenline.errors import InvalidRequest, UnsupportedParameter
from tokenline.schemas.chat import ChatMessage
from tokenline.schemas.free_form import JsonObject, JsonValue
from tokenline.schemas.limits import (
    MAX_CONVERSATION_CHARACTERS,
    MAX_INPUT_ITEMS,
    MAX_METADATA_ENTRIES,
    MAX_TOOLS,
)
from tokenline.schemas.native import NativeBody
from tokenline.schemas.reading import StrictModel, parse_translated

# By the native name of each field.
_DIALECT_NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}
# These would give more than the one output that a response has, or another kind.
_UNSUPPORTED_NATIVE_FIELDS = {"n", "prompt", "messages", "echo", "logprobs", "top_logprobs"}


class Text(StrictModel):
    no_op_values: ClassVar = {"verbosity": ("medium",)}

    format: JsonObject = Field(default_factory=lambda: {"type": "text"})


class ResponseBody(StrictModel):
    """Fields that mean the same as in a chat are left for the chat's body to check."""

    model_config = ConfigDict(extra="allow")
    no_op_values: ClassVar = {
        "include": ([],),
        "truncation": ("disabled",),
        "reasoning": ({},),
        "top_logprobs": (0,),
    }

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

    def conversation(self, history: list[Message]) -> list[Message]:
        if isinstance(self.input, str):
            return [*history, {"role": "user", "content": self.input}]
        if isinstance(self.input, list) and len(self.input) > MAX_INPUT_ITEMS:
            raise InvalidRequest(
                f"`input` has {len(self.input)} items, over the limit of {MAX_INPUT_ITEMS}.", "input"
            )
        if not isinstance(self.input, list) or not all(isinstance(item, dict) for item in self.input):
            raise InvalidRequest("`input` must be text or a list of items.", "input")
        return with_items(history, self.input)

    def to_native(self, conversation: list[Message]) -> NativeBody:
        passed_through = self.model_extra or {}
        if unsupported := _UNSUPPORTED_NATIVE_FIELDS & passed_through.keys():
            name = min(unsupported)
            raise UnsupportedParameter(f"`{name}` is not supported.", name)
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
        echoed = self.model_dump(include=set(ResponseBody.model_fields) - {"input", "stream"})
        for name in ("temperature", "top_p"):
            if name in native.model_fields_set:
                echoed[name] = getattr(native, name)
        echoed["background"] = native.background
        echoed["parallel_tool_calls"] = native.parallel_tool_calls
        return echoed

    def _translated_fields(self, conversation: list[Message]) -> dict[str, Any]:
        messages = conversation
        if self.instructions:
            messages = [{"role": "system", "content": self.instructions}, *conversation]
        tool_choice = self.tool_choice
        if isinstance(tool_choice, dict):
            tool_choice = _nest_under("function", tool_choice)
        response_format = self.text.format
        if response_format.get("type") == "json_schema":
            response_format = _nest_under("json_schema", response_format)
        return {
            "messages": messages,
            "max_tokens": self.max_output_tokens,
            "tools": [_nest_under("function", tool) for tool in self.tools],
            "tool_choice": tool_choice,
            "response_format": response_format,
        }


def _count_characters(message: ChatMessage) -> int:
    count = len(message.content or "") + len(message.tool_call_id or "")
    for call in message.tool_calls or ():
        count += len(call.id or "") + len(call.function.name) + len(call.function.arguments)
    return count


def _nest_under(key: str, flat: dict[str, Any]) -> dict[str, Any]:
    """Responses has an object's fields beside its `type`, where a chat has them one level down."""
    return {"type": flat.get("type"), key: {name: value for name, value in flat.items() if name != "type"}}
