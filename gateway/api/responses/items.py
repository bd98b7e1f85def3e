"""Turns the items of the Responses API, input and output alike, into chat messages."""

from typing import Any

from tokenline.errors import UnsupportedParameter

Item = dict[str, Any]
Message = dict[str, Any]


def with_items(history: list[Message], items: list[Item]) -> list[Message]:
    """A copy of the conversation, with the items at its end."""
    messages = list(history)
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
            case other:
                raise UnsupportedParameter(
                    f"`input` items of type {str(other)[:60]} are not supported.", "input"
                )
    return messages


def _append_tool_call(messages: list[Message], item: Item) -> None:
    """In a chat, calls belong to an assistant's message."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant"})
    function = {"name": item.get("name"), "arguments": item.get("arguments")}
    tool_calls = [*messages[-1].get("tool_calls", ()), {"id": item.get("call_id"), "function": function}]
    messages[-1] = messages[-1] | {"tool_calls": tool_calls}


def _chat_content(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    return [_chat_part(part) for part in content]


def _chat_part(part: Any) -> Any:
    if isinstance(part, dict) and part.get("type") in ("input_text", "output_text"):
        return {"type": "text", "text": part.get("text")}
    return part
