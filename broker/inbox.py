"""Reads the Redis inbox, and turns each entry into a request, or into a request that has already failed."""

import hashlib
import logging
import re
from dataclasses import replace

from tokenline.errors import InvalidRequest, RequestTooLarge, TokenlineError, UnsupportedParameter
from tokenline.protocol import codec
from tokenline.protocol.events import error_event
from tokenline.protocol.request import Request
from tokenline.runtime.settings import Settings
from tokenline.schemas.limits import MAX_BODY_BYTES
from tokenline.schemas.native import NativeBody
from tokenline.schemas.prompt_lengths import check_prompt_lengths
from tokenline.schemas.reading import parse_body, read_json
from tokenline.store.operations import InboxEntry, Ingest, ReadInbox, milliseconds

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_BUSY_SECONDS = 10
_RETRY_SECONDS = 1.0
_MAX_ENTRIES_PER_READ = 32
_VALID_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
# A producer may choose any entry id, however large, and Lua's numbers are floats.
_MAX_CREATED = 2**52
# Enough to name one that is unknown.
_MAX_FIELDS = 8
_TOO_LARGE_EVENT = error_event(
    RequestTooLarge("The request is too large for the memory budget in Redis (--redis-memory).").to_record()
)


class InboxReader:
    """Decides when to read the inbox, and what to do with its entries."""

    def __init__(self, settings: Settings) -> None:
        self.due_at = 0.0
        self._settings = settings
        self._operations_in_flight = 0
        self._busy_until = 0.0

    def read_if_due(self, num_wanted: int, now: float, next_wake_at: float) -> ReadInbox | None:
        if now < self.due_at or self._operations_in_flight or num_wanted <= 0:
            return None
        # An inbox that has long been empty is read only when the broker wakes anyway.
        self.due_at = now + _POLL_SECONDS if now < self._busy_until else next_wake_at
        self._operations_in_flight += 1
        return ReadInbox(min(num_wanted, _MAX_ENTRIES_PER_READ), MAX_BODY_BYTES, _MAX_FIELDS)

    def on_entries(self, entries: list[InboxEntry], max_model_len: int | None, now: float) -> list[Ingest]:
        self._operations_in_flight += len(entries) - 1
        if entries:
            self.due_at = now
            self._busy_until = now + _BUSY_SECONDS
        return [ingest_operation(entry, self._settings, max_model_len) for entry in entries]

    def on_ingested(self, left_in_inbox: bool, now: float) -> None:
        self._operations_in_flight -= 1
        if left_in_inbox:
            self.due_at = now + _RETRY_SECONDS


def ingest_operation(entry: InboxEntry, settings: Settings, max_model_len: int | None) -> Ingest:
    """The time and the seed come from the entry, so one that is read twice is the same request both times."""
    requested_id = entry.fields.get(b"id", entry.id.encode()).decode(errors="replace")
    duplicate_id = InvalidRequest(f"A request with the id {requested_id[:64]} already exists.", "id")
    entry_milliseconds = int(entry.id.partition("-")[0])
    ingest = Ingest(
        entry=entry.id,
        id=requested_id if _VALID_ID.fullmatch(requested_id) else entry.id,
        created=min(entry_milliseconds, _MAX_CREATED),
        retention=milliseconds(settings.retention),
        duplicate_id_error=error_event(duplicate_id.to_record()),
        too_large_error=_TOO_LARGE_EVENT,
    )
    try:
        request = _parse_entry(entry, requested_id, settings.model_names)
        request = check_prompt_lengths(request, max_model_len, settings.max_input_tokens)
        request_json = codec.to_json(request)
    except TokenlineError as error:
        return replace(ingest, error=error_event(error.to_record()))
    except Exception:
        # An entry that crashed the broker would still be first in line for the next one.
        logger.exception("Cannot read the inbox entry %s", entry.id)
        return replace(ingest, error=error_event(TokenlineError("The entry could not be read.").to_record()))
    timeout = None if request.timeout is None else milliseconds(request.timeout)
    return replace(ingest, request=request_json, priority=request.priority, timeout=timeout)


def _parse_entry(entry: InboxEntry, requested_id: str, model_names: tuple[str, ...]) -> Request:
    if not _VALID_ID.fullmatch(requested_id):
        raise InvalidRequest("`id` must be 1 to 64 letters, digits, hyphens or underscores.", "id")
    if b"request" not in entry.fields:
        raise InvalidRequest("The entry has no `request` field.", "request")
    if unknown_fields := entry.fields.keys() - {b"id", b"request"}:
        name = min(unknown_fields)[:64].decode(errors="replace")
        raise UnsupportedParameter(f"An entry has only `request` and `id`, not `{name}`.", name)
    digest = hashlib.sha256(f"{entry.id} {requested_id}".encode()).digest()
    seed = int.from_bytes(digest[:8]) >> 1
    body = parse_body(NativeBody, read_json(entry.fields[b"request"]) | {"background": True})
    return body.to_request(model_names, seed)
