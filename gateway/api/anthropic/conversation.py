"""Turns Anthropic's system prompt and messages into a chat's messages."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from gateway.api.anthropic.blocks import (
    Block,
    InputMessage,
    RedactedThinkingBlock,
    SearchResultBlock,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
)
from tokenline.errors import InvalidRequest
from tokenline.schemas.field_policy import report_ignored

Message = dict[str, Any]

_BLOCK_TYPES_BY_ROLE = {
    "system": {"text"},
    "user": {"text", "search_result", "tool_result"},
    "assistant": {"text", "thinking", "redacted_thinking", "tool_use"},
}
# Claude Code starts its system prompt with such a block. It varies, so no prefix would ever be cached.
_BILLING_NOTE = "x-anthropic-billing-header"


def chat_messages(system: list[TextBlock], messages: list[InputMessage]) -> list[Message]:
    """Consecutive messages of one role are one turn. The reply continues a last one of the assistant's."""
    chat: list[Message] = []
    for role, group in groupby(_visible_messages(system, messages), key=lambda message: message[0]):
        blocks = [block for _, content in group for block in content]
        if role == "assistant":
            chat.append(_assistant_message(blocks))
        else:
            chat += _results_and_text(role, blocks)
    if chat and chat[-1]["role"] == "assistant":
        if "tool_calls" in chat[-1]:
            raise InvalidRequest(
                "`messages` ends with a `tool_use`, which needs a user message with its `tool_result`.",
                "messages",
            )
        if not chat[-1]["content"] and "reasoning_content" in chat.pop():
            report_ignored("messages[].content[].thinking")
    if not chat:
        raise InvalidRequest("`messages` has no content.", "messages")
    return chat


def _visible_messages(
    system: list[TextBlock], messages: list[InputMessage]
) -> Iterator[tuple[str, list[Block]]]:
    """The role and content of each that the model is to see."""
    instructions: list[Block] = [block for block in system if not _is_billing_note(block)]
    if len(instructions) < len(system):
        report_ignored(f"system[].{_BILLING_NOTE}")
    if _text_of(instructions):
        yield "system", instructions
    last_user_index = max(
        (index for index, message in enumerate(messages) if message.role == "user"), default=0
    )
    for index, message in enumerate(messages):
        _check_message(message, f"messages[{index}]")
        is_cleared = message.clear_at == "next_user_message" and index < last_user_index
        if message.content and not is_cleared:
            yield message.role, message.content


def _is_billing_note(block: TextBlock) -> bool:
    return block.text.startswith(f"{_BILLING_NOTE}:") and "\n" not in block.text.rstrip()


def _check_message(message: InputMessage, path: str) -> None:
    if message.role != "system":
        if message.content is None:
            raise InvalidRequest(f"`{path}.content`: Field required.", f"{path}.content")
        if message.clear_at != "never":
            raise InvalidRequest(f"`{path}.clear_at` is only for a system message.", f"{path}.clear_at")
    for index, block in enumerate(message.content or ()):
        if block.type not in _BLOCK_TYPES_BY_ROLE[message.role]:
            param = f"{path}.content[{index}]"
            raise InvalidRequest(
                f"`{param}`: The role `{message.role}` cannot have a `{block.type}` block.", param
            )


def _assistant_message(blocks: list[Block]) -> Message:
    message: Message = {"role": "assistant", "content": _text_of(blocks)}
    if thoughts := [
        block.thinking for block in blocks if isinstance(block, ThinkingBlock) and block.thinking
    ]:
        message["reasoning_content"] = "\n".join(thoughts)
    if calls := [_tool_call(block) for block in blocks if isinstance(block, ToolUseBlock)]:
        message["tool_calls"] = calls
    if any(isinstance(block, RedactedThinkingBlock) for block in blocks):
        # Only Anthropic can read it.
        report_ignored("messages[].content[].redacted_thinking")
    return message


def _tool_call(block: ToolUseBlock) -> dict[str, Any]:
    return {"id": block.id, "function": {"name": block.name, "arguments": block.input}}


def _results_and_text(role: str, blocks: list[Block]) -> list[Message]:
    """Results come first, since templates expect them straight after their calls."""
    messages = [_tool_message(block) for block in blocks if isinstance(block, ToolResultBlock)]
    text = _text_of(blocks)
    if text or not messages:
        messages.append({"role": role, "content": text})
    return messages


def _tool_message(result: ToolResultBlock) -> Message:
    text = "\n".join(part.text for part in result.content)
    if result.is_error or result.status == "failed":
        # Templates have no place for the flag.
        text = f"Error: {text}"
    return {"role": "tool", "tool_call_id": result.tool_use_id, "content": text}


def _text_of(blocks: list[Block]) -> str:
    return "\n".join(block.text for block in blocks if isinstance(block, TextBlock | SearchResultBlock))
