"""Logged events as TGI's replies, stream events and errors."""

import json
from statistics import fmean
from typing import Any

from gateway.api.tgi.bodies import GenerateBody, tgi_name
from gateway.streaming.delivery import raise_if_failed
from tokenline.errors import InvalidRequest, Overloaded, TokenlineError
from tokenline.protocol.events import Choice, Event, Transcript, compact_json, is_generated


def tgi_error(error: TokenlineError) -> tuple[dict[str, str], int]:
    if isinstance(error, InvalidRequest):
        name = tgi_name(error.param)
        message = error.message.replace(f"`{error.param}`", f"`{name}`")
        message = message if not name or name in message else f"`{name}`: {message}"
        status = 422 if error.status == 400 else error.status
        return {"error": f"Input validation error: {message}", "error_type": "validation"}, status
    if isinstance(error, Overloaded):
        return {"error": error.message, "error_type": "overloaded"}, 429
    if error.status == 500:
        return {"error": error.message, "error_type": "generation"}, 424
    return {"error": error.message, "error_type": "incomplete_generation"}, error.status


def _token(event: Event) -> dict[str, Any]:
    special = event.get("special", False)
    text = bytes(event["bytes"]).decode(errors="replace") if special or "text" not in event else event["text"]
    return {"id": event["token_id"], "text": text, "logprob": event["logprob"], "special": special}


class Reply:
    def __init__(self, body: GenerateBody, full_text_by_default: bool) -> None:
        self._given = given = body.parameters
        full_text = full_text_by_default if given.return_full_text is None else given.return_full_text
        self._prefix = body.inputs if full_text else ""
        self._accepted: Event = {}
        self._streamed = Choice()

    def whole(self, events: list[Event]) -> dict[str, Any]:
        self._accepted = events[0]
        choices = Transcript.of(events).choices
        choices.sort(
            key=lambda choice: -fmean(token["logprob"] for token in filter(is_generated, choice.tokens))
        )
        best, *others = map(self._sequence, choices)
        reply = {"generated_text": best.pop("generated_text")}
        if self._given.details or self._given.decoder_input_details:
            reply["details"] = best | {"best_of_sequences": others} if others else best
        return reply

    def frames(self, data: bytes) -> list[str]:
        event = json.loads(data)
        if event["type"] == "accepted":
            self._accepted = event
        if event["type"] != "token":
            try:
                raise_if_failed(event)
            except TokenlineError as error:
                return [self.failure(error)]
            return []
        tokens = self._streamed.tokens
        tokens.append(event)
        frame: dict[str, Any] = {
            "index": len(tokens),
            "token": _token(event),
            "generated_text": None,
            "details": None,
        }
        if event["top_logprobs"]:
            frame["top_tokens"] = list(map(_token, event["top_logprobs"]))
        if "finish_reason" in event:
            frame["generated_text"] = self._prefix + self._streamed.text
            if self._given.details:
                frame["details"] = self._ending(tokens) | {"input_length": self._accepted["prompt_tokens"]}
        return [compact_json(frame)]

    def failure(self, error: TokenlineError) -> str:
        return compact_json(tgi_error(error)[0])

    def _ending(self, tokens: list[Event]) -> dict[str, Any]:
        reason = "stop_sequence" if isinstance(tokens[-1].get("stop_reason"), str) else "eos_token"
        return {
            # TGI checks the length first.
            "finish_reason": "length" if len(tokens) == self._accepted["max_tokens"] else reason,
            "generated_tokens": len(tokens),
            "seed": self._accepted["seed"] if self._given.samples else None,
        }

    def _sequence(self, choice: Choice) -> dict[str, Any]:
        tokens = list(filter(is_generated, choice.tokens))
        prefill = map(_token, choice.tokens[: len(choice.tokens) - len(tokens)])
        sequence = self._ending(tokens) | {
            "generated_text": self._prefix + Choice(tokens).text,
            "prefill": [{name: token[name] for name in ("id", "text", "logprob")} for token in prefill],
            "tokens": list(map(_token, tokens)),
        }
        if self._given.top_n_tokens:
            sequence["top_tokens"] = [list(map(_token, token["top_logprobs"])) for token in tokens]
        return sequence
