"""Logged events as TGI's full responses and stream events."""

import json
from statistics import fmean
from typing import Any

from gateway.api.tgi.bodies import GenerateBody
from gateway.api.tgi.errors import tgi_error_format
from gateway.streaming.failures import failure_of
from gateway.streaming.sse import SseFrame
from tokenline.errors import TokenlineError
from tokenline.protocol.events import Choice, Event, Transcript, compact_json, is_generated


class TgiRenderer:
    def __init__(self, body: GenerateBody, full_text_by_default: bool) -> None:
        self._parameters = body.parameters
        full_text = body.parameters.return_full_text
        if full_text is None:
            full_text = full_text_by_default
        self._text_prefix = body.inputs if full_text else ""
        self._accepted_event: Event = {}
        self._streamed = Choice()

    def full_body(self, events: list[Event]) -> dict[str, Any]:
        self._accepted_event = events[0]
        choices = sorted(Transcript.of(events).choices, key=_mean_logprob, reverse=True)
        best, *others = [self._sequence(choice) for choice in choices]
        body = {"generated_text": best.pop("generated_text")}
        if self._parameters.details or self._parameters.decoder_input_details:
            if others:
                best["best_of_sequences"] = others
            body["details"] = best
        return body

    def event_frames(self, data: bytes) -> list[SseFrame]:
        event = json.loads(data)
        if event["type"] == "token":
            return [self._token_frame(event)]
        if event["type"] == "accepted":
            self._accepted_event = event
        if error := failure_of(event):
            return [self.error_frame(error)]
        return []

    def error_frame(self, error: TokenlineError) -> SseFrame:
        body, _ = tgi_error_format(error)
        return SseFrame(compact_json(body))

    def _token_frame(self, event: Event) -> SseFrame:
        tokens = self._streamed.tokens
        tokens.append(event)
        chunk: dict[str, Any] = {
            "index": len(tokens),
            "token": _token(event),
            "generated_text": None,
            "details": None,
        }
        if event["top_logprobs"]:
            chunk["top_tokens"] = _top_tokens(event)
        if "finish_reason" in event:
            chunk["generated_text"] = self._text_prefix + self._streamed.text
            if self._parameters.details:
                input_length = self._accepted_event["prompt_tokens"]
                chunk["details"] = self._finish_details(tokens) | {"input_length": input_length}
        return SseFrame(compact_json(chunk))

    def _finish_details(self, tokens: list[Event]) -> dict[str, Any]:
        # TGI checks the length first.
        if len(tokens) == self._accepted_event["max_tokens"]:
            finish_reason = "length"
        elif isinstance(tokens[-1].get("stop_reason"), str):
            finish_reason = "stop_sequence"
        else:
            finish_reason = "eos_token"
        return {
            "finish_reason": finish_reason,
            "generated_tokens": len(tokens),
            "seed": self._accepted_event["seed"] if self._parameters.uses_sampling else None,
        }

    def _sequence(self, choice: Choice) -> dict[str, Any]:
        generated = [token for token in choice.tokens if is_generated(token)]
        prompt = [token for token in choice.tokens if not is_generated(token)]
        sequence = self._finish_details(generated) | {
            "generated_text": self._text_prefix + Choice(generated).text,
            "prefill": [_prefill_token(token) for token in prompt],
            "tokens": [_token(token) for token in generated],
        }
        if self._parameters.top_n_tokens:
            sequence["top_tokens"] = [_top_tokens(token) for token in generated]
        return sequence


def _mean_logprob(choice: Choice) -> float:
    return fmean(token["logprob"] for token in choice.tokens if is_generated(token))


def _token(event: Event) -> dict[str, Any]:
    special = event.get("special", False)
    # A special token's text may have been skipped, and an entry of `top_logprobs` has only bytes.
    has_text = "text" in event and not special
    text = event["text"] if has_text else bytes(event["bytes"]).decode(errors="replace")
    return {"id": event["token_id"], "text": text, "logprob": event["logprob"], "special": special}


def _prefill_token(event: Event) -> dict[str, Any]:
    token = _token(event)
    del token["special"]
    return token


def _top_tokens(event: Event) -> list[dict[str, Any]]:
    return [_token(candidate) for candidate in event["top_logprobs"]]
