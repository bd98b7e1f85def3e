"""Turns an entry of the Redis inbox into a request, or into the error that it deserves."""

import hashlib
import logging
import re
from dataclasses import replace

from tokenline.errors import InvalidRequest, TokenlineError, UnsupportedParameter
from tokenline.protocol import codec
from tokenline.protocol.events import error_event
from tokenline.runtime.settings import Settings
from tokenline.schemas.native import NativeBody
from tokenline.schemas.reading import parse_body, read_json
from tokenline.store.operations import InboxEntry, Ingest, milliseconds

logger = logging.getLogger(__name__)


def ingestion_of(entry: InboxEntry, settings: Settings) -> Ingest:
    wanted = entry.fields.get(b"id", entry.id.encode()).decode(errors="replace")
    valid = re.fullmatch(r"[A-Za-z0-9_-]{1,64}", wanted) is not None
    taken = InvalidRequest(f"A request with the id {wanted[:64]} already exists.", "id")
    ingest = Ingest(
        entry=entry.id,
        id=wanted if valid else entry.id,
        # From the entry, like the seed: if Redis loses its tail and this is read twice, it is
        # the same request both times. A producer may choose any entry id, however large.
        created=min(int(entry.id.partition("-")[0]), 2**52),
        retention=milliseconds(settings.retention),
        taken_error=error_event(taken.to_record()),
    )
    try:
        if not valid:
            raise InvalidRequest("`id` must be 1 to 64 letters, digits, hyphens or underscores.", "id")
        if b"request" not in entry.fields:
            raise InvalidRequest("The entry has no `request` field.", "request")
        for field in sorted(entry.fields.keys() - {b"id", b"request"}):
            name = field[:64].decode(errors="replace")
            raise UnsupportedParameter(f"An entry has only `request` and `id`, not `{name}`.", name)
        seed = int.from_bytes(hashlib.sha256(f"{entry.id} {wanted}".encode()).digest()[:8]) >> 1
        body = parse_body(NativeBody, read_json(entry.fields[b"request"]) | {"background": True})
        request = body.to_request(settings.model, seed)
        stored = codec.to_json(request)
    except TokenlineError as error:
        return replace(ingest, error=error_event(error.to_record()))
    except Exception:
        # An entry that crashed the broker would still be first in line for the next one.
        logger.exception("Cannot read the inbox entry %s", entry.id)
        return replace(ingest, error=error_event(TokenlineError("The entry could not be read.").to_record()))
    timeout = None if request.timeout is None else milliseconds(request.timeout)
    return replace(ingest, request=stored, priority=request.priority, timeout=timeout)
