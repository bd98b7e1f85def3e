"""Logged events as the native API gives them: unchanged in a stream, or added up."""

from collections import defaultdict
from functools import partial
from typing import Any

from gateway.http.accepted import Origin
from gateway.http.choices import SpooledChoice
from gateway.http.long_json import SpooledArray
from gateway.http.renderers import BodyRenderer, StreamRenderer
from gateway.http.spool import Spool
from gateway.streaming.sse import SseFrame
from tokenline.errors import ErrorRecord, TokenlineError
from tokenline.protocol.events import Event, error_event, error_of, is_generated, usage_so_far


class NativeStreamRenderer(StreamRenderer):
    def event_frames(self, data: bytes) -> list[SseFrame]:
        return [SseFrame(data.decode())]

    def skip(self, data: bytes) -> None:
        pass

    def error_frame(self, error: TokenlineError) -> SseFrame:
        return SseFrame(error_event(error.to_record()))


class SnapshotRenderer(BodyRenderer):
    """A log from its first event up to some point."""

    def __init__(self, spool: Spool, request_id: str, state: str) -> None:
        super().__init__(spool)
        self.origin = Origin()
        self._request_id = request_id
        self._state = state
        self._num_choices = 0
        # All by choice.
        self._choices: dict[int, SpooledChoice] = defaultdict(partial(SpooledChoice, spool))
        self._token_ids: dict[int, SpooledArray] = defaultdict(partial(SpooledArray, spool))
        self._prompt_logprobs: dict[int, SpooledArray] = defaultdict(partial(SpooledArray, spool))
        # Fields that only some logs give the body.
        self._extra_fields: dict[str, Any] = {}
        self._done: Event | None = None
        self._prompt_tokens = 0
        self._completion_tokens = 0
        self._error: ErrorRecord | None = None

    def apply(self, event: Event) -> None:
        self.origin = self.origin.after(event)
        if event["type"] == "token":
            self._choices[event["choice"]].add_token(event)
            if event.get("echoed", True):
                self._token_ids[event["choice"]].append(event["token_id"])
            if "prompt_logprobs" in event:
                self._prompt_logprobs[event["choice"]].append(event["prompt_logprobs"])
            self._completion_tokens += is_generated(event)
        elif event["type"] == "accepted":
            self._num_choices = event["choices"]
            self._prompt_tokens = event["prompt_tokens"]
            self._extra_fields |= {
                name: event[name] for name in ("model", "prompt_token_ids") if name in event
            }
        elif event["type"] == "done":
            self._done = event
        elif event["type"] == "error":
            self._error = error_of(event).to_record()

    def body(self) -> dict[str, Any]:
        return {
            "id": self._request_id,
            "state": self._state,
            "choices": [self._choice(index) for index in range(self._num_choices)],
            "usage": usage_so_far(self._prompt_tokens, self._completion_tokens, self._done),
            "error": vars(self._error) if self._error else None,
            "fingerprint": self.origin.fingerprint,
            "model_version": self.origin.model_version,
            **self._extra_fields,
        }

    def _choice(self, index: int) -> dict[str, Any]:
        if index not in self._choices:
            return {"index": index, "text": "", "token_ids": [], "finish_reason": None}
        choice = self._choices[index]
        fields: dict[str, Any] = {
            "index": index,
            "text": choice.text,
            "token_ids": self._token_ids[index],
            "finish_reason": choice.finish_reason,
        }
        if choice.score is not None:
            fields["score"] = choice.score
        if index in self._prompt_logprobs:
            fields["prompt_logprobs"] = self._prompt_logprobs[index]
        if choice.reasoning:
            fields["reasoning"] = choice.reasoning
        if choice.tool_calls:
            fields["tool_calls"] = choice.tool_calls
        return fields
