"""Logged events as TGI's full responses and stream events."""

import math
from fractions import Fraction
from typing import Any

from gateway.api.tgi.bodies import GenerateBody
from gateway.api.tgi.errors import tgi_error_format
from gateway.http.long_json import SpooledArray, SpooledString
from gateway.http.renderers import BodyRenderer, StreamRenderer, json_frame, parse_json
from gateway.http.spool import Spool
from gateway.streaming.failures import failure_of
from gateway.streaming.sse import SseFrame
from tokenline.errors import TokenlineError
from tokenline.protocol.events import Event, compact_json, is_generated


class _Sequence:
    """What one choice has generated so far."""

    def __init__(self, spool: Spool) -> None:
        self.text = SpooledString(spool)
        self.num_tokens = 0
        self.hit_stop_string = False
        # For `details`.
        self.prefill = SpooledArray(spool)
        self.tokens = SpooledArray(spool)
        self.top_tokens = SpooledArray(spool)
        # For `best_of`. It is exact, so that rounding never decides the order.
        self.logprob_sum: Fraction | float = Fraction(0)

    @property
    def mean_logprob(self) -> float:
        return float(self.logprob_sum) / self.num_tokens

    def add_token(self, token: Event) -> None:
        self.text.append(token["text"])
        self.num_tokens += 1
        self.hit_stop_string = isinstance(token.get("stop_reason"), str)

    def add_logprob(self, logprob: float) -> None:
        self.logprob_sum += Fraction(logprob) if math.isfinite(logprob) else logprob


class TgiRenderer(BodyRenderer, StreamRenderer):
    """Renders either a full response or a stream.

    At the root route, the text includes the prompt by default, and a full response is in a list.
    """

    def __init__(self, body: GenerateBody, at_root: bool) -> None:
        super().__init__()
        parameters = body.parameters
        self._parameters = parameters
        self._at_root = at_root
        self._has_details = parameters.details or parameters.decoder_input_details
        includes_prompt = at_root if parameters.return_full_text is None else parameters.return_full_text
        self._prompt_to_include = body.inputs if includes_prompt else ""
        self._text_prefix = SpooledString(self.spool)
        self._accepted_event: Event = {}
        self._sequences: list[_Sequence] = []

    def apply(self, event: Event) -> None:
        if event["type"] == "accepted":
            self._on_accepted(event)
        if event["type"] != "token":
            return
        sequence = self._sequences[event["choice"]]
        if not is_generated(event):
            sequence.prefill.append(_prefill_token(event))
            return
        sequence.add_token(event)
        if len(self._sequences) > 1:
            sequence.add_logprob(event["logprob"])
        if self._has_details:
            sequence.tokens.append(_token(event))
            if self._parameters.top_n_tokens:
                sequence.top_tokens.append(_top_tokens(event))

    def body(self) -> object:
        ranked = sorted(self._sequences, key=lambda sequence: sequence.mean_logprob, reverse=True)
        best, *others = [self._details(sequence) for sequence in ranked]
        body = {"generated_text": best.pop("generated_text")}
        if self._has_details:
            if others:
                best["best_of_sequences"] = others
            body["details"] = best
        return [body] if self._at_root else body

    def event_frames(self, data: bytes) -> list[SseFrame]:
        event = parse_json(data)
        self._apply_streamed(event)
        if event["type"] == "token":
            return [self._token_frame(event)]
        if error := failure_of(event):
            return [self.error_frame(error)]
        return []

    def skip(self, data: bytes) -> None:
        self._apply_streamed(parse_json(data))

    def error_frame(self, error: TokenlineError) -> SseFrame:
        body, _ = tgi_error_format(error)
        return SseFrame(compact_json(body))

    def _on_accepted(self, event: Event) -> None:
        self._accepted_event = event
        self._sequences = [_Sequence(self.spool) for _ in range(event["choices"])]
        self._text_prefix.append(self._prompt_to_include)
        self._prompt_to_include = ""

    def _apply_streamed(self, event: Event) -> None:
        """A stream has one choice, and keeps only its text."""
        if event["type"] == "token":
            self._sequences[0].add_token(event)
        elif event["type"] == "accepted":
            self._on_accepted(event)

    def _token_frame(self, event: Event) -> SseFrame:
        sequence = self._sequences[0]
        chunk: dict[str, Any] = {
            "index": sequence.num_tokens,
            "token": _token(event),
            "generated_text": None,
            "details": None,
        }
        if event["top_logprobs"]:
            chunk["top_tokens"] = _top_tokens(event)
        if "finish_reason" not in event:
            return SseFrame(compact_json(chunk))
        chunk["generated_text"] = self._text_prefix + sequence.text
        if self._parameters.details:
            input_length = self._accepted_event["prompt_tokens"]
            chunk["details"] = self._finish_details(sequence) | {"input_length": input_length}
        return json_frame(chunk)

    def _finish_details(self, sequence: _Sequence) -> dict[str, Any]:
        # TGI checks the length first.
        if sequence.num_tokens == self._accepted_event["max_tokens"]:
            finish_reason = "length"
        elif sequence.hit_stop_string:
            finish_reason = "stop_sequence"
        else:
            finish_reason = "eos_token"
        return {
            "finish_reason": finish_reason,
            "generated_tokens": sequence.num_tokens,
            "seed": self._accepted_event["seed"] if self._parameters.uses_sampling else None,
        }

    def _details(self, sequence: _Sequence) -> dict[str, Any]:
        details = self._finish_details(sequence) | {
            "generated_text": self._text_prefix + sequence.text,
            "prefill": sequence.prefill,
            "tokens": sequence.tokens,
        }
        if self._parameters.top_n_tokens:
            details["top_tokens"] = sequence.top_tokens
        return details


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
