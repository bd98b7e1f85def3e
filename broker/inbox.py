"""Turns an entry of the Redis inbox into a request, or into a request that has already failed."""

import hashlib
import logging
import re
from dataclasses import replace

from tokenline.errors import InvalidRequest, TokenlineError, UnsupportedParameter
from tokenline.protocol import codec
from tokenline.protocol.events import error_event
from tokenline.protocol.request import Request
from tokenline.runtime.settings import Settings
from tokenline.schemas.native import NativeBody
from tokenline.schemas.reading import parse_body, read_json
from tokenline.store.operations import InboxEntry, Ingest, milliseconds

logger = logging.getLogger(__name__)

_VALID_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
# A producer may choose any entry id, however large, and Lua's numbers are floats.
_MAX_CREATED = 2**52


def ingest_operation(entry: InboxEntry, settings: Settings) -> Ingest:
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
    )
    try:
        request = _parse_entry(entry, requested_id, settings.model)
        request_json = codec.to_json(request)
    except TokenlineError as error:
        return replace(ingest, error=error_event(error.to_record()))
    except Exception:
        # An entry that crashed the broker would still be first in line for the next one.
        logger.exception("Cannot read the inbox entry %s", entry.id)
        return replace(ingest, error=error_event(TokenlineError("The entry could not be read.").to_record()))
    timeout = None if request.timeout is None else milliseconds(request.timeout)
    return replace(ingest, request=request_json, priority=request.priority, timeout=timeout)


def _parse_entry(entry: InboxEntry, requested_id: str, model: str) -> Request:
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
    return body.to_request(model, seed)
