"""Reads an HTTP request's body, and the headers with which a client retries or resumes."""

from typing import Any

from fastapi import Request as HttpRequest
from starlette.requests import ClientDisconnect

from gateway.http.digest import digest_in_turns, digest_of
from gateway.request_service import Submission
from gateway.streaming.sse import parse_event_id
from tokenline.errors import InvalidRequest
from tokenline.protocol.request import Request
from tokenline.schemas.reading import check_body_size, read_json

# A body up to this size is parsed, checked and hashed in one turn of the event loop.
_ONE_TURN_BYTES = 256 << 10
_DIGEST_KEY = "tokenline.digest"


async def read_json_body(http: HttpRequest) -> dict[str, Any]:
    """Whatever the content type says, since `curl -d` says the wrong one."""
    raw = await read_raw_body(http)
    content = read_json(raw)
    if len(raw) > _ONE_TURN_BYTES:
        # Here it can be spread over many turns, and in `resumable_submission` it could not.
        http.scope[_DIGEST_KEY] = await digest_in_turns([http.scope["path"], content])
    return content


async def read_raw_body(http: HttpRequest) -> bytes:
    content_length = http.headers.get("content-length", "")
    if content_length.isdecimal():
        check_body_size(int(content_length))
    raw = bytearray()
    try:
        async for chunk in http.stream():
            raw += chunk
            check_body_size(len(raw))
    except ClientDisconnect:
        raise InvalidRequest("The connection closed before the body ended.") from None
    return bytes(raw)


def resumable_submission(
    http: HttpRequest, content: dict[str, Any], request: Request, model: str | None
) -> Submission:
    """Honours Idempotency-Key and Last-Event-ID. `content` is the body as the client sent it."""
    last_event_id = None
    if header := http.headers.get("last-event-id"):
        last_event_id = parse_event_id(header)
        if not last_event_id.request_id:
            raise InvalidRequest("Last-Event-ID must start with the request's id.", "Last-Event-ID")
    return Submission(
        request,
        model,
        digest=http.scope.get(_DIGEST_KEY) or digest_of([http.scope["path"], content]),
        idempotency_key=http.headers.get("idempotency-key"),
        last_event_id=last_event_id,
    )
