"""The events of a request's log, and the result that they add up to."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import to_json

from tokenline.errors import ErrorRecord, TokenlineError
from tokenline.protocol.request import Job

Event = dict[str, Any]


def compact_json(value: object) -> str:
    """ASCII only: some SSE clients split lines on U+2028."""
    try:
        # Several times faster than the json module, and every token passes here twice.
        return to_json(value, ensure_ascii=True).decode()
    except ValueError:
        # Half of a surrogate pair.
        return json.dumps(value, separators=(",", ":"))


def accepted_event(
    job: Job, created_milliseconds: int, fingerprint: str | None, model_version: str = "", model: str = ""
) -> str:
    event: Event = {
        "type": "accepted",
        "created": created_milliseconds // 1000,
        "seed": job.sampling.seed,
        "choices": job.choices,
        "prompt_tokens": job.prompt_tokens,
        "max_tokens": min(job.max_tokens),
    }
    if fingerprint:
        event["fingerprint"] = fingerprint
    if model:
        event["model"] = model
    if model_version:
        event["model_version"] = model_version
    if job.sampling.return_token_ids:
        # Last, so that a gateway can pass them on without parsing them.
        event["prompt_token_ids"] = job.prompts
    return compact_json(event)


def error_event(error: ErrorRecord) -> str:
    return compact_json({"type": "error", "error": vars(error)})


def error_of(event: Event) -> TokenlineError:
    fields = event["error"]
    return ErrorRecord(fields["code"], fields["message"], fields["param"], fields["retryable"]).to_error()


def cached_tokens(done: Event) -> int:
    """How many of the prompt's tokens came from the prefix cache. An older log may not say."""
    count: int = done["usage"].get("prompt_tokens_details", {}).get("cached_tokens", 0)
    return count


def usage_so_far(prompt_tokens: int, completion_tokens: int, done: Event | None = None) -> dict[str, Any]:
    """In the form of `done`'s usage. Only that event knows the cached tokens."""
    usage: dict[str, Any] = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }
    if done and "prompt_tokens_details" in done["usage"]:
        usage["prompt_tokens_details"] = done["usage"]["prompt_tokens_details"]
    return usage


def is_terminal(data: bytes) -> bool:
    """Tells without parsing, since `type` is always written first."""
    return data.startswith((b'{"type":"done"', b'{"type":"error"'))


def is_generated(event: Event) -> bool:
    """Whether it counts as a completion token."""
    return event["type"] == "token" and "prompt" not in event


@dataclass
class Choice:
    tokens: list[Event] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join([token["text"] for token in self.tokens])

    @property
    def reasoning(self) -> str:
        return "".join(token.get("reasoning", "") for token in self.tokens)

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        """Each has `index` and `arguments`, and `id` and `name` if its first delta is here."""
        deltas_by_call: dict[int, list[dict[str, Any]]] = {}
        for token in self.tokens:
            for delta in token.get("tool_calls", ()):
                deltas_by_call.setdefault(delta["index"], []).append(delta)
        return [
            deltas[0] | {"arguments": "".join([delta["arguments"] for delta in deltas])}
            for deltas in deltas_by_call.values()
        ]


@dataclass
class Transcript:
    """A log's tokens by choice, for a client. It holds every event, so a server must not use it."""

    choices: list[Choice] = field(default_factory=list)

    @classmethod
    def of(cls, events: Iterable[Event]) -> "Transcript":
        transcript = cls()
        for event in events:
            if event["type"] == "token":
                transcript.choices[event["choice"]].tokens.append(event)
            elif event["type"] == "accepted":
                transcript.choices = [Choice() for _ in range(event["choices"])]
        return transcript
