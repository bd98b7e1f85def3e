"""What a reply takes from a log's `accepted` event: its version, fingerprint and prompts' token ids."""

from collections.abc import Iterator
from typing import NamedTuple

from gateway.http.long_json import LongValue
from gateway.http.renderers import parse_json
from tokenline.protocol.events import Event

FINGERPRINT_HEADER = "x-tokenline-fingerprint"
MODEL_VERSION_HEADER = "x-tokenline-model-version"

_ACCEPTED_START = b'{"type":"accepted"'
_PROMPTS_START = b',"prompt_token_ids":[['
_PROMPTS_END = b"]]}"
_CHUNK_BYTES = 64 << 10


class _TokenIds(LongValue):
    """One prompt's, as they were logged."""

    __slots__ = ("_items",)

    def __init__(self, items: bytes) -> None:
        self._items = items

    def json_chunks(self) -> Iterator[bytes]:
        yield b"["
        for start in range(0, len(self._items), _CHUNK_BYTES):
            yield self._items[start : start + _CHUNK_BYTES]
        yield b"]"


def parse_event(data: bytes) -> Event:
    """Any event. Prompts can have millions of ids, so each prompt's stay unparsed, as a long value."""
    if not data.startswith(_ACCEPTED_START) or _PROMPTS_START not in data:
        event: Event = parse_json(data)
        return event
    other_fields, _, prompts = data.removesuffix(_PROMPTS_END).partition(_PROMPTS_START)
    accepted: Event = parse_json(other_fields + b"}")
    accepted["prompt_token_ids"] = [_TokenIds(items) for items in prompts.split(b"],[")]
    return accepted


def fingerprint_after(event: Event, before: str | None = None) -> str | None:
    """Follows a log's fingerprint, which no longer holds once the request has moved to other numerics."""
    if event["type"] == "accepted":
        return event.get("fingerprint")
    return None if "numerics_changed" in event else before


class Origin(NamedTuple):
    """What made a reply. Neither is known before its request is accepted, or in an older release's log."""

    model_version: str | None = None
    fingerprint: str | None = None

    def after(self, event: Event) -> "Origin":
        if event["type"] == "accepted":
            return Origin(event.get("model_version"), event.get("fingerprint"))
        return Origin(self.model_version) if "numerics_changed" in event else self

    @property
    def headers(self) -> dict[str, str]:
        values = {MODEL_VERSION_HEADER: self.model_version, FINGERPRINT_HEADER: self.fingerprint}
        return {name: value for name, value in values.items() if value}
