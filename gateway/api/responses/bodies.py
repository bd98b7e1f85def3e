"""The body of POST /v1/responses, translated to a chat."""

from typing import Any, ClassVar

from pydantic import ConfigDict, Field

from tokenline.errors import InvalidRequest, UnsupportedParameter
from tokenline.schemas.native import NativeBody
from tokenline.schemas.reading import JsonObject, Strict, parse_translated

Item = dict[str, Any]

_THEIR_NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}
# These would give more than the one output that a response has, or another kind.
_NOT_HERE = {"n", "prompt", "messages", "echo", "logprobs", "top_logprobs"}


class Text(Strict):
    neutral: ClassVar = {"verbosity": ("medium",)}

    format: JsonObject = Field(default_factory=lambda: {"type": "text"})


class ResponseBody(Strict):
    """Fields that mean the same as in a chat are left for the chat's body to check."""

    model_config = ConfigDict(extra="allow")
    neutral: ClassVar = {
        "include": ([],),
        "truncation": ("disabled",),
        "reasoning": ({},),
        "top_logprobs": (0,),
    }

    input: Any
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: int | None = None
    tools: list[JsonObject] = Field(default_factory=list)
    tool_choice: Any = "auto"
    text: Text = Text()
    metadata: dict[str, str] = Field(default_factory=dict)
    store: bool = True
    stream: bool = False

    def conversation(self, earlier: list[Item]) -> list[Item]:
        if isinstance(self.input, str):
            return [*earlier, {"role": "user", "content": self.input}]
        if not isinstance(self.input, list) or not all(isinstance(item, dict) for item in self.input):
            raise InvalidRequest("`input` must be text or a list of items.", "input")
        return add_items(earlier, self.input)

    def as_native(self, conversation: list[Item]) -> NativeBody:
        extra = self.model_extra or {}
        for name in sorted(_NOT_HERE & extra.keys()):
            raise UnsupportedParameter(f"`{name}` is not supported.", name)
        choice, form = self.tool_choice, self.text.format
        fields = {
            "messages": [{"role": "system", "content": self.instructions}] * bool(self.instructions)
            + conversation,
            "max_tokens": self.max_output_tokens,
            "tools": [_nested(tool, "function") for tool in self.tools],
            "tool_choice": _nested(choice, "function") if isinstance(choice, dict) else choice,
            "response_format": _nested(form, "json_schema") if form.get("type") == "json_schema" else form,
        }
        for name in sorted(fields.keys() & extra.keys()):
            raise UnsupportedParameter(f"`{name}` is called `{_THEIR_NAMES[name]}` here.", name)
        return parse_translated(NativeBody, extra | fields, _THEIR_NAMES)

    def echoed(self, native: NativeBody) -> Item:
        """What every view of the response repeats of its request."""
        own = self.model_dump(include=set(ResponseBody.model_fields) - {"input", "stream"})
        given = {name: getattr(native, name) for name in {"temperature", "top_p"} & native.model_fields_set}
        return (
            own | given | {"background": native.background, "parallel_tool_calls": native.parallel_tool_calls}
        )


def _nested(flat: Item, key: str) -> Item:
    return {"type": flat.get("type"), key: {name: value for name, value in flat.items() if name != "type"}}


def _content(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = ("input_text", "output_text")
    return [
        {"type": "text", "text": part.get("text")}
        if isinstance(part, dict) and part.get("type") in texts
        else part
        for part in content
    ]


def add_items(earlier: list[Item], items: list[Item]) -> list[Item]:
    """Input and output items alike, as chat messages."""
    messages = list(earlier)
    for item in items:
        match item.get("type") or "message":
            case "message":
                messages.append({"role": item.get("role"), "content": _content(item.get("content"))})
            case "function_call":
                function = {"name": item.get("name"), "arguments": item.get("arguments")}
                joins = messages and messages[-1]["role"] == "assistant"
                turn: Item = messages.pop() if joins else {"role": "assistant"}
                calls = [*turn.get("tool_calls", ()), {"id": item.get("call_id"), "function": function}]
                messages.append(turn | {"tool_calls": calls})
            case "function_call_output":
                output = _content(item.get("output"))
                messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": output})
            case "reasoning":
                # Models are trained without the reasoning of their earlier turns.
                pass
            case other:
                raise UnsupportedParameter(
                    f"`input` items of type {str(other)[:60]} are not supported.", "input"
                )
    return messages
