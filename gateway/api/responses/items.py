"""Turns the items of the Responses API, input and output alike, into chat messages."""

import json
from typing import Any, ClassVar

from gateway.api.responses.nested_fields import parse_at
from gateway.api.responses.tools import CUSTOM_TOOL_ARGUMENT, function_name
from tokenline.errors import InvalidRequest, UnsupportedParameter
from tokenline.schemas.reading import StrictModel

Item = dict[str, Any]
Message = dict[str, Any]

# The types of item that are no part of the conversation. `ResponseBody.with_input` reads them.
SETTINGS_ITEMS = ("additional_tools", "configuration_update")
# Of any type of item. Those that are not read only repeat what a response said of the item.
_KNOWN_FIELDS = frozenset(
    {"type", "id", "status", "role", "content", "summary", "parsed_arguments"}
    | {"call_id", "name", "namespace", "arguments", "input", "output"}
)
# The field that holds a part's text, by the part's type.
_TEXT_FIELDS = {
    **dict.fromkeys(["input_text", "output_text", "text", "reasoning_text", "summary_text"], "text"),
    "refusal": "refusal",
}


class _OtherFields(StrictModel):
    hints: ClassVar = frozenset({"async", "caller", "encrypted_content", "phase"})


def with_items(history: list[Message], items: list[Item]) -> list[Message]:
    """A copy of the conversation, with the items at its end."""
    conversation = _Conversation(history)
    # Items are too many to judge a name more than once.
    judged = set(_KNOWN_FIELDS)
    for index, item in enumerate(items):
        path = f"input[{index}]"
        match item.get("type") or "message":
            case "message":
                conversation.add_message(item.get("role"), _chat_content(item.get("content")))
            case "function_call":
                conversation.add_call(item, item.get("arguments"))
            case "custom_tool_call":
                conversation.add_call(item, _custom_arguments(item, path))
            case "function_call_output" | "custom_tool_call_output":
                output = _chat_content(item.get("output"))
                conversation.add_message("tool", output, tool_call_id=item.get("call_id"))
            case "reasoning":
                conversation.add_reasoning(_reasoning_text(item, path))
            case settings if settings in SETTINGS_ITEMS:
                continue
            case str(other):
                raise UnsupportedParameter(f"`input` items of type {other[:60]} are not supported.", "input")
            case _:
                raise UnsupportedParameter("The `type` of an `input` item must be a string.", "input")
        if new_fields := {name: item[name] for name in item if name not in judged and item[name] is not None}:
            parse_at(path, _OtherFields, new_fields)
            judged.update(new_fields)
    return conversation.finish()


class _Conversation:
    """In a chat, the reasoning, text and calls of one turn are one message of the assistant's."""

    def __init__(self, history: list[Message]) -> None:
        self._messages = list(history)
        if history:
            # It may be added to.
            self._messages[-1] = {
                name: list(value) if name == "tool_calls" else value for name, value in history[-1].items()
            }
        # What is yet to be added to the last message's fields.
        self._pieces: dict[str, list[str]] = {}

    def add_message(self, role: Any, content: Any, **fields: Any) -> None:
        if role == "assistant" and isinstance(content, str) and self._is_in_turn():
            self._pieces.setdefault("content", []).append(content)
        else:
            self._start_message({"role": role, **fields, "content": content})

    def add_reasoning(self, text: str) -> None:
        if text:
            if not self._is_in_turn():
                self._start_message({"role": "assistant", "content": ""})
            self._pieces.setdefault("reasoning_content", []).append(text)

    def add_call(self, item: Item, arguments: Any) -> None:
        if not self._messages or self._messages[-1]["role"] != "assistant":
            self._start_message({"role": "assistant"})
        function = {"name": function_name(item.get("name"), item.get("namespace")), "arguments": arguments}
        self._messages[-1].setdefault("tool_calls", []).append(
            {"id": item.get("call_id"), "function": function}
        )

    def finish(self) -> list[Message]:
        self._join_pieces()
        return self._messages

    def _is_in_turn(self) -> bool:
        """Whether the last message has calls that await their results, or only reasoning so far."""
        if not self._messages or self._messages[-1]["role"] != "assistant":
            return False
        last = self._messages[-1]
        if not isinstance(last.get("content") or "", str):
            return False
        return "tool_calls" in last or self._pieces.keys() == {"reasoning_content"}

    def _start_message(self, message: Message) -> None:
        self._join_pieces()
        self._messages.append(message)

    def _join_pieces(self) -> None:
        for name, pieces in self._pieces.items():
            last = self._messages[-1]
            last[name] = "".join([last.get(name) or "", *pieces])
        self._pieces = {}


def _custom_arguments(item: Item, path: str) -> str:
    if not isinstance(item.get("input"), str):
        raise InvalidRequest(f"`{path}.input` must be text.", f"{path}.input")
    return json.dumps({CUSTOM_TOOL_ARGUMENT: item["input"]}, ensure_ascii=False)


def _reasoning_text(item: Item, path: str) -> str:
    """Some clients keep only a summary. The template decides which turns' reasoning the model sees."""
    name = "content" if item.get("content") else "summary"
    text = _chat_content(item.get(name) or "")
    if not isinstance(text, str):
        raise InvalidRequest(f"`{path}.{name}` must be a list of text parts.", f"{path}.{name}")
    return text


def _chat_content(content: Any) -> Any:
    """Text parts are joined, so that only their text is stored. The chat refuses any other part."""
    if isinstance(content, list) and all(isinstance(_text_of(part), str) for part in content):
        return "\n".join(map(_text_of, content))
    return content


def _text_of(part: Any) -> Any:
    if isinstance(part, dict) and isinstance(part.get("type"), str) and part["type"] in _TEXT_FIELDS:
        return part.get(_TEXT_FIELDS[part["type"]])
    return None
