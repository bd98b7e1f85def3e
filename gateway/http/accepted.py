"""What a reply takes from a log's `accepted` event: its fingerprint, and its prompts' token ids."""

from collections.abc import Iterator

from gateway.http.long_json import LongValue
from gateway.http.renderers import parse_json
from tokenline.protocol.events import Event

FINGERPRINT_HEADER = "x-tokenline-fingerprint"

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


def fingerprint_header(fingerprint: str | None) -> dict[str, str]:
    return {FINGERPRINT_HEADER: fingerprint} if fingerprint else {}
