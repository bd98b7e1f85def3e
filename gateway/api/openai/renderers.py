"""Logged events as OpenAI's chunks and full responses."""

from collections import Counter
from typing import Any, ClassVar

from pydantic_core import from_json

from gateway.http.errors import openai_error_body
from gateway.streaming.failures import failure_of
from gateway.streaming.sse import SseFrame
from tokenline.errors import TokenlineError
from tokenline.protocol.events import Choice, Event, Transcript, compact_json


class OpenAIRenderer:
    id_prefix: ClassVar[str]
    # The `object` field of each.
    full_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, request_id: str, model: str, include_usage: bool) -> None:
        self._id = f"{self.id_prefix}-{request_id}"
        self._model = model
        self._include_usage = include_usage
        self._created = 0

    def full_body(self, events: list[Event]) -> dict[str, Any]:
        self._created = events[0]["created"]
        transcript = Transcript.of(events)
        choices = [
            self._choice_with_score(index, choice, streamed=False)
            for index, choice in enumerate(transcript.choices)
        ]
        return self._envelope(self.full_object, choices) | {"usage": transcript.usage}

    def event_frames(self, data: bytes) -> list[SseFrame]:
        event = from_json(data)
        if event["type"] == "token":
            choice = self._choice_with_score(event["choice"], Choice([event]), streamed=True)
            return [self._chunk(choice)]
        if event["type"] == "accepted":
            self._created = event["created"]
            return [self._chunk(choice) for choice in self._opening_choices(event["choices"])]
        if event["type"] == "beams":
            return []
        if error := failure_of(event):
            return [self.error_frame(error)]
        done = SseFrame("[DONE]")
        if not self._include_usage:
            return [done]
        usage_chunk = self._envelope(self.chunk_object, []) | {"usage": event["usage"]}
        return [SseFrame(compact_json(usage_chunk)), done]

    def error_frame(self, error: TokenlineError) -> SseFrame:
        return SseFrame(compact_json(openai_error_body(error)))

    def _choice(self, index: int, output: Choice, streamed: bool) -> dict[str, Any]:
        """`output` has one token when streamed, and otherwise all of them."""
        raise NotImplementedError

    def _opening_choices(self, num_choices: int) -> list[dict[str, Any]]:
        """What a stream says of each choice before its first token."""
        return []

    def _choice_with_score(self, index: int, output: Choice, streamed: bool) -> dict[str, Any]:
        choice = self._choice(index, output, streamed)
        if output.score is not None:
            choice["score"] = output.score
        return choice

    def _chunk(self, choice: dict[str, Any]) -> SseFrame:
        chunk = self._envelope(self.chunk_object, [choice])
        if self._include_usage:
            chunk["usage"] = None
        return SseFrame(compact_json(chunk))

    def _envelope(self, object_type: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return {
            "id": self._id,
            "object": object_type,
            "created": self._created,
            "model": self._model,
            "choices": choices,
        }


class ChatRenderer(OpenAIRenderer):
    id_prefix = "chatcmpl"
    full_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _opening_choices(self, num_choices: int) -> list[dict[str, Any]]:
        # In chunks of their own: the SDK counts the logprobs of a stream's first chunk twice.
        delta = {"role": "assistant", "content": ""}
        return [
            {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
            for index in range(num_choices)
        ]

    def _choice(self, index: int, output: Choice, streamed: bool) -> dict[str, Any]:
        message: dict[str, Any] = {} if streamed else {"role": "assistant"}
        message["content"] = output.text
        if reasoning := output.reasoning:
            message["reasoning_content"] = reasoning
        if tool_calls := output.tool_calls:
            message["content"] = output.text or None
            message["tool_calls"] = [_tool_call(call, streamed) for call in tool_calls]
        return {
            "index": index,
            "delta" if streamed else "message": message,
            "logprobs": _chat_logprobs(output.tokens) if _has_logprobs(output) else None,
            "finish_reason": output.finish_reason,
        }


class CompletionRenderer(OpenAIRenderer):
    id_prefix = "cmpl"
    full_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, request_id: str, model: str, include_usage: bool) -> None:
        super().__init__(request_id, model, include_usage)
        # By choice.
        self._text_offsets: Counter[int] = Counter()

    def _choice(self, index: int, output: Choice, streamed: bool) -> dict[str, Any]:
        return {
            "index": index,
            "text": output.text,
            "logprobs": self._logprobs(index, output.tokens) if _has_logprobs(output) else None,
            "finish_reason": output.finish_reason,
        }

    def _logprobs(self, index: int, tokens: list[Event]) -> dict[str, Any]:
        offsets = []
        for token in tokens:
            offsets.append(self._text_offsets[index])
            self._text_offsets[index] += _count_character_starts(token["bytes"])
        return {
            "tokens": [_token_text(token) for token in tokens],
            "token_logprobs": [token["logprob"] for token in tokens],
            "top_logprobs": [_completion_top_logprobs(token) for token in tokens],
            "text_offset": offsets,
        }


def _has_logprobs(output: Choice) -> bool:
    """The log has a token's bytes only if the request asked for logprobs."""
    return "bytes" in output.tokens[0]


def _token_text(token: Event) -> str:
    raw = bytes(token["bytes"])
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def _count_character_starts(utf8: list[int]) -> int:
    """Every byte starts a character, except those of the form 10xxxxxx."""
    return len([byte for byte in utf8 if byte & 0xC0 != 0x80])


def _tool_call(call: dict[str, Any], streamed: bool) -> dict[str, Any]:
    fields = {"index": call["index"]} if streamed else {}
    # The SDK joins repeated strings, so a call's id and name are only in its first delta.
    if "id" in call:
        fields |= {"id": call["id"], "type": "function"}
    fields["function"] = {name: call[name] for name in ("name", "arguments") if name in call}
    return fields


def _chat_logprobs(tokens: list[Event]) -> dict[str, Any]:
    content = []
    for token in tokens:
        entry = _chat_logprob(token)
        entry["top_logprobs"] = [_chat_logprob(candidate) for candidate in token["top_logprobs"]]
        content.append(entry)
    return {"content": content}


def _chat_logprob(token: Event) -> dict[str, Any]:
    return {"token": _token_text(token), "logprob": token["logprob"], "bytes": token["bytes"]}


def _completion_top_logprobs(token: Event) -> dict[str, float] | None:
    # The first token of an echoed prompt has no logprob.
    if token["logprob"] is None:
        return None
    return {_token_text(candidate): candidate["logprob"] for candidate in [*token["top_logprobs"], token]}
