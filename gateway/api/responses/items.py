"""Turns the items of the Responses API, input and output alike, into chat messages."""

from typing import Any

from tokenline.errors import UnsupportedParameter

Item = dict[str, Any]
Message = dict[str, Any]


def with_items(history: list[Message], items: list[Item]) -> list[Message]:
    """A copy of the conversation, with the items at its end."""
    # Calls may be added to the last message.
    messages = [*history[:-1], *map(_copy_message, history[-1:])]
    for item in items:
        match item.get("type") or "message":
            case "message":
                messages.append({"role": item.get("role"), "content": _chat_content(item.get("content"))})
            case "function_call":
                _append_tool_call(messages, item)
            case "function_call_output":
                output = _chat_content(item.get("output"))
                messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": output})
            case "reasoning":
                # Models are trained without the reasoning of their earlier turns.
                pass
            case str(other):
                raise UnsupportedParameter(f"`input` items of type {other[:60]} are not supported.", "input")
            case _:
                raise UnsupportedParameter("The `type` of an `input` item must be a string.", "input")
    return messages


def _copy_message(message: Message) -> Message:
    return {name: list(value) if name == "tool_calls" else value for name, value in message.items()}


def _append_tool_call(messages: list[Message], item: Item) -> None:
    """In a chat, calls belong to an assistant's message."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant"})
    function = {"name": item.get("name"), "arguments": item.get("arguments")}
    messages[-1].setdefault("tool_calls", []).append({"id": item.get("call_id"), "function": function})


def _chat_content(content: Any) -> Any:
    """Text parts are joined, so that only their text is stored. The chat refuses any other part."""
    if isinstance(content, list) and all(map(_is_text_part, content)):
        return "\n".join(part["text"] for part in content)
    return content


def _is_text_part(part: Any) -> bool:
    return (
        isinstance(part, dict)
        and part.get("type") in ("input_text", "output_text", "text")
        and isinstance(part.get("text"), str)
    )
