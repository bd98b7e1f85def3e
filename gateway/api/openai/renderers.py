"""Logged events as OpenAI's chunks and full responses."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

from gateway.api.openai.logprobs import (
    COMPLETION_LOGPROB_FIELDS,
    chat_logprobs,
    completion_logprobs,
    has_logprobs,
    num_characters,
)
from gateway.http.choices import SpooledChoice, ToolCall
from gateway.http.errors import openai_error_body
from gateway.http.long_json import SpooledArray
from gateway.http.renderers import BodyRenderer, StreamRenderer, parse_json
from gateway.request_service import RequestService
from gateway.streaming.failures import failure_of
from gateway.streaming.sse import SseFrame
from gateway.streaming.subscription import Subscription
from tokenline.errors import TokenlineError
from tokenline.protocol.events import Event, compact_json, is_generated
from tokenline.protocol.request import SamplingParams


@dataclass(frozen=True)
class ReplyOptions:
    """What the request's body says of its reply's form."""

    continuous_usage: bool = False
    return_token_ids: bool = False
    include_reasoning: bool = True
    sampling: SamplingParams = field(default_factory=SamplingParams)


class OpenAIRenderer(BodyRenderer, StreamRenderer):
    """Renders either a full response or a stream."""

    id_prefix: ClassVar[str]
    # The `object` field of each.
    full_object: ClassVar[str]
    chunk_object: ClassVar[str]
    # Whether a chunk's logprobs depend on the tokens before it.
    has_text_offsets: ClassVar[bool] = False

    def __init__(
        self, request_id: str, model: str, include_usage: bool, options: ReplyOptions | None = None
    ) -> None:
        super().__init__()
        self._id = f"{self.id_prefix}-{request_id}"
        self._model = model
        self._include_usage = include_usage
        self._options = options or ReplyOptions()
        self._accepted: Event = {}
        # For a full response.
        self._choices: dict[int, SpooledChoice] = defaultdict(partial(SpooledChoice, self.spool, _tool_call))
        self._completion_tokens = 0

    @property
    def needs_every_token(self) -> bool:
        """Whether a resumed stream depends on the tokens that its client already has."""
        has_offsets = self.has_text_offsets and self._options.sampling.top_logprobs is not None
        return has_offsets or self._options.continuous_usage

    async def prepare(self, service: RequestService, subscription: Subscription) -> None:
        """Call it once, before the response is made. If it raises, it has closed the subscription."""

    def apply(self, event: Event) -> None:
        if event["type"] == "token":
            self._choices[event["choice"]].add_token(event)
            self._completion_tokens += is_generated(event)
            if has_logprobs(event):
                self._add_logprobs(event)
        elif event["type"] == "accepted":
            self._accepted = event

    def body(self) -> dict[str, Any]:
        choices = [
            _with_score(self._full_choice(index, choice), choice.score)
            for index, choice in sorted(self._choices.items())
        ]
        prompt_tokens = self._accepted["prompt_tokens"]
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": prompt_tokens + self._completion_tokens,
        }
        return self._envelope(self.full_object, choices) | {"usage": usage}

    def event_frames(self, data: bytes) -> list[SseFrame]:
        event = parse_json(data)
        if event["type"] == "token":
            return [self._chunk(_with_score(self._chunk_choice(event), event.get("score")))]
        if event["type"] == "accepted":
            self._accepted = event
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

    def skip(self, data: bytes) -> None:
        if not self._accepted:
            self._accepted = parse_json(data)

    def error_frame(self, error: TokenlineError) -> SseFrame:
        return SseFrame(compact_json(openai_error_body(error)))

    def _add_logprobs(self, token: Event) -> None:
        """Keeps them for the full response."""
        raise NotImplementedError

    def _full_choice(self, index: int, choice: SpooledChoice) -> dict[str, Any]:
        raise NotImplementedError

    def _chunk_choice(self, token: Event) -> dict[str, Any]:
        raise NotImplementedError

    def _opening_choices(self, num_choices: int) -> list[dict[str, Any]]:
        """What a stream says of each choice before its first token."""
        return []

    def _chunk(self, choice: dict[str, Any]) -> SseFrame:
        chunk = self._envelope(self.chunk_object, [choice])
        if self._include_usage:
            chunk["usage"] = None
        return SseFrame(compact_json(chunk))

    def _envelope(self, object_type: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return {
            "id": self._id,
            "object": object_type,
            "created": self._accepted["created"],
            "model": self._model,
            "choices": choices,
        }


class ChatRenderer(OpenAIRenderer):
    id_prefix = "chatcmpl"
    full_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self, request_id: str, model: str, include_usage: bool, options: ReplyOptions | None = None
    ) -> None:
        super().__init__(request_id, model, include_usage, options)
        # By choice.
        self._logprobs: dict[int, SpooledArray] = {}

    def _add_logprobs(self, token: Event) -> None:
        index = token["choice"]
        if index not in self._logprobs:
            self._logprobs[index] = SpooledArray(self.spool)
        self._logprobs[index].append(chat_logprobs(token))

    def _full_choice(self, index: int, choice: SpooledChoice) -> dict[str, Any]:
        return {
            "index": index,
            "message": {"role": "assistant"} | _message(choice.text, choice.reasoning, choice.tool_calls),
            "logprobs": {"content": self._logprobs[index]} if index in self._logprobs else None,
            "finish_reason": choice.finish_reason,
        }

    def _chunk_choice(self, token: Event) -> dict[str, Any]:
        tool_calls = None
        if "tool_calls" in token:
            tool_calls = [{"index": delta["index"]} | _tool_call(delta) for delta in token["tool_calls"]]
        return {
            "index": token["choice"],
            "delta": _message(token["text"], token.get("reasoning"), tool_calls),
            "logprobs": {"content": [chat_logprobs(token)]} if has_logprobs(token) else None,
            "finish_reason": token.get("finish_reason"),
        }

    def _opening_choices(self, num_choices: int) -> list[dict[str, Any]]:
        # In chunks of their own: the SDK counts the logprobs of a stream's first chunk twice.
        delta = {"role": "assistant", "content": ""}
        return [
            {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
            for index in range(num_choices)
        ]


class CompletionRenderer(OpenAIRenderer):
    id_prefix = "cmpl"
    full_object = "text_completion"
    chunk_object = "text_completion"
    has_text_offsets = True

    def __init__(
        self, request_id: str, model: str, include_usage: bool, options: ReplyOptions | None = None
    ) -> None:
        super().__init__(request_id, model, include_usage, options)
        # Both by choice.
        self._text_offsets: defaultdict[int, int] = defaultdict(int)
        self._logprobs: dict[int, dict[str, SpooledArray]] = {}

    def skip(self, data: bytes) -> None:
        event = parse_json(data)
        if event["type"] == "accepted":
            self._accepted = event
        elif has_logprobs(event):
            self._pass_text(event)

    def _add_logprobs(self, token: Event) -> None:
        index = token["choice"]
        if index not in self._logprobs:
            self._logprobs[index] = {name: SpooledArray(self.spool) for name in COMPLETION_LOGPROB_FIELDS}
        entries = completion_logprobs(token, self._pass_text(token))
        for array, entry in zip(self._logprobs[index].values(), entries, strict=True):
            array.append(entry)

    def _full_choice(self, index: int, choice: SpooledChoice) -> dict[str, Any]:
        return {
            "index": index,
            "text": choice.text,
            "logprobs": self._logprobs.get(index),
            "finish_reason": choice.finish_reason,
        }

    def _chunk_choice(self, token: Event) -> dict[str, Any]:
        logprobs = None
        if has_logprobs(token):
            entries = completion_logprobs(token, self._pass_text(token))
            logprobs = {name: [entry] for name, entry in zip(COMPLETION_LOGPROB_FIELDS, entries, strict=True)}
        return {
            "index": token["choice"],
            "text": token["text"],
            "logprobs": logprobs,
            "finish_reason": token.get("finish_reason"),
        }

    def _pass_text(self, token: Event) -> int:
        """Gives the token's offset in its choice's text, and moves past it."""
        offset = self._text_offsets[token["choice"]]
        self._text_offsets[token["choice"]] = offset + num_characters(token)
        return offset


def _with_score(choice: dict[str, Any], score: float | None) -> dict[str, Any]:
    if score is not None:
        choice["score"] = score
    return choice


def _message(text: object, reasoning: object, tool_calls: object) -> dict[str, Any]:
    """Of a whole choice, or of one token."""
    message = {"content": text}
    if reasoning:
        message["reasoning_content"] = reasoning
    if tool_calls:
        message["content"] = text or None
        message["tool_calls"] = tool_calls
    return message


def _tool_call(call: ToolCall) -> ToolCall:
    # The SDK joins repeated strings, so a call's id and name are only in its first delta.
    fields = {"id": call["id"], "type": "function"} if "id" in call else {}
    fields["function"] = {name: call[name] for name in ("name", "arguments") if name in call}
    return fields
