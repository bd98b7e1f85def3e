"""Reads the Redis inbox, and turns each entry into a request, or into a request that has already failed."""

import hashlib
import logging
import re
from collections.abc import Callable
from dataclasses import replace

from broker.models.cards import max_input_tokens, max_model_len
from broker.models.registry import ModelRegistry
from broker.models.table import ModelTable, Target
from tokenline.errors import InvalidRequest, RequestTooLarge, TokenlineError, UnsupportedParameter
from tokenline.protocol import codec
from tokenline.protocol.events import error_event
from tokenline.protocol.models import DEFAULT_MODEL
from tokenline.protocol.request import Request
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
_START = "0-0"
_NAMES_OF_THE_DEFAULT = ("", "tgi", "dummy")
# How many more requests of a model the broker wants. It may be less than none.
RoomFor = Callable[[str], int]
_TOO_LARGE_EVENT = error_event(
    RequestTooLarge("The request is too large for the memory budget in Redis (--redis-memory).").to_record()
)


class InboxReader:
    """Decides when to read the inbox, and what to do with its entries.

    The entries of a model that has enough requests stay there. They are passed over, so that another
    model's do not wait behind them, and are read again when there is room.
    """

    def __init__(self, registry: ModelRegistry) -> None:
        self.due_at = 0.0
        self._registry = registry
        self._operations_in_flight = 0
        self._busy_until = 0.0
        # Every entry up to this one is gone, or has been passed over.
        self._head = _START
        # By model: the id after which its entries that were passed over begin.
        self._backlogs: dict[str, str] = {}
        # The model whose backlog is being read, if one is. Such reads and those from the head take turns.
        self._reading_for: str | None = None

    def read_if_due(self, room_for: RoomFor, now: float, next_wake_at: float) -> ReadInbox | None:
        if now < self.due_at or self._operations_in_flight:
            return None
        models = self._registry.table.models
        head_room = sum(max(0, room_for(key)) for key in models if key not in self._backlogs)
        ready = [key for key in self._backlogs if key not in models or room_for(key) > 0]
        if not (head_room or ready):
            return None
        self._reading_for = ready[0] if ready and (self._reading_for is None or not head_room) else None
        # An inbox that has long been empty is read only when the broker wakes anyway.
        self.due_at = now + _POLL_SECONDS if now < self._busy_until else next_wake_at
        self._operations_in_flight += 1
        if self._reading_for is None:
            return ReadInbox(min(head_room, _MAX_ENTRIES_PER_READ), MAX_BODY_BYTES, _MAX_FIELDS, self._head)
        return ReadInbox(
            _MAX_ENTRIES_PER_READ, MAX_BODY_BYTES, _MAX_FIELDS, self._backlogs[self._reading_for]
        )

    def on_entries(self, entries: list[InboxEntry] | None, room_for: RoomFor, now: float) -> list[Ingest]:
        """`entries` is None after an error."""
        ingests = []
        if entries is not None and self._reading_for is None:
            ingests = self._take_from_head(entries, room_for)
        elif entries is not None and self._reading_for is not None:
            ingests = self._take_from_backlog(self._reading_for, entries, room_for)
        if not self._backlogs:
            self._head = _START
        self._operations_in_flight += len(ingests) - 1
        if entries:
            self.due_at = now
            self._busy_until = now + _BUSY_SECONDS
        return ingests

    def on_ingested(self, left_in_inbox: bool, now: float) -> None:
        self._operations_in_flight -= 1
        if left_in_inbox:
            self.due_at = now + _RETRY_SECONDS
            self._head, self._backlogs = _START, {}

    def _take_from_head(self, entries: list[InboxEntry], room_for: RoomFor) -> list[Ingest]:
        ingests: list[Ingest] = []
        for entry in entries:
            ingest = ingest_operation(entry, self._registry)
            num_taken = sum(each.queue == ingest.queue for each in ingests)
            if ingest.error or (ingest.queue not in self._backlogs and num_taken < room_for(ingest.queue)):
                ingests.append(ingest)
            else:
                self._backlogs.setdefault(ingest.queue, self._head)
            self._head = entry.id
        return ingests

    def _take_from_backlog(self, key: str, entries: list[InboxEntry], room_for: RoomFor) -> list[Ingest]:
        ingests: list[Ingest] = []
        # It goes to the back of the line.
        cursor = self._backlogs.pop(key)
        for entry in entries:
            if _id_order(entry.id) > _id_order(self._head):
                return ingests
            ingest = ingest_operation(entry, self._registry)
            if ingest.error or ingest.queue == key:
                if not ingest.error and len(ingests) >= room_for(key):
                    break
                ingests.append(ingest)
            cursor = entry.id
        if entries:
            self._backlogs[key] = cursor
        return ingests


def _id_order(entry_id: str) -> tuple[int, ...]:
    return tuple(map(int, entry_id.split("-")))


def ingest_operation(entry: InboxEntry, registry: ModelRegistry) -> Ingest:
    """The time and the seed come from the entry, so one that is read twice is the same request both times."""
    requested_id = entry.fields.get(b"id", entry.id.encode()).decode(errors="replace")
    duplicate_id = InvalidRequest(f"A request with the id {requested_id[:64]} already exists.", "id")
    entry_milliseconds = int(entry.id.partition("-")[0])
    ingest = Ingest(
        entry=entry.id,
        id=requested_id if _VALID_ID.fullmatch(requested_id) else entry.id,
        created=min(entry_milliseconds, _MAX_CREATED),
        retention=milliseconds(registry.settings.retention),
        duplicate_id_error=error_event(duplicate_id.to_record()),
        too_large_error=_TOO_LARGE_EVENT,
    )
    try:
        request, target = _parse_entry(entry, requested_id, registry.table)
        request = check_prompt_lengths(
            request, max_model_len(target, registry), max_input_tokens(target, registry)
        )
        request_json = codec.to_json(request)
    except TokenlineError as error:
        return replace(ingest, error=error_event(error.to_record()))
    except Exception:
        # An entry that crashed the broker would still be first in line for the next one.
        logger.exception("Cannot read the inbox entry %s", entry.id)
        return replace(ingest, error=error_event(TokenlineError("The entry could not be read.").to_record()))
    timeout = None if request.timeout is None else milliseconds(request.timeout)
    return replace(
        ingest,
        request=request_json,
        priority=request.priority,
        timeout=timeout,
        model=target.key,
        queue=target.queue,
    )


def _parse_entry(entry: InboxEntry, requested_id: str, table: ModelTable) -> tuple[Request, Target]:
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
    name = body.model or ""
    key = table.keys_by_name.get(name, DEFAULT_MODEL if name in _NAMES_OF_THE_DEFAULT else None)
    if key is None or key not in table.targets:
        raise table.not_found(name)
    return body.to_request(name, seed), table.targets[key]
