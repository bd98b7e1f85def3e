"""Reads HTTP requests, and writes JSON and errors, the same way on every route."""

import hashlib
import json
from collections.abc import Callable
from typing import Any

from fastapi import Request as HttpRequest
from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from gateway.metrics import count_refusal
from gateway.request_service import Submission, parse_event_id
from tokenline.errors import InvalidRequest, Overloaded, TokenlineError
from tokenline.protocol.events import compact_json
from tokenline.protocol.request import Request
from tokenline.schemas.reading import check_body_size, read_json


async def read_content(http: HttpRequest) -> dict[str, Any]:
    """Whatever the content type says, since `curl -d` says the wrong one."""
    return read_json(await read_body(http))


async def read_body(http: HttpRequest) -> bytes:
    raw, promised = bytearray(), http.headers.get("content-length", "")
    check_body_size(int(promised) if promised.isdecimal() else 0)
    try:
        async for piece in http.stream():
            raw += piece
            check_body_size(len(raw))
    except ClientDisconnect:
        raise InvalidRequest("The connection closed before the body ended.") from None
    return bytes(raw)


def submission_of(http: HttpRequest, content: dict[str, Any], request: Request) -> Submission:
    digest = hashlib.sha256(json.dumps([http.scope["path"], content], sort_keys=True).encode()).hexdigest()
    resumes = None
    if last_event := http.headers.get("last-event-id"):
        resumes = parse_event_id(last_event)
        if not resumes[0]:
            raise InvalidRequest("Last-Event-ID must start with the request's id.", "Last-Event-ID")
    return Submission(request, digest[:32], http.headers.get("idempotency-key"), resumes)


def json_response(content: object, status: int = 200, request_id: str | None = None) -> Response:
    headers = {"x-request-id": request_id} if request_id else None
    return Response(compact_json(content), status, headers, "application/json")


def error_body(error: TokenlineError) -> dict[str, Any]:
    """OpenAI's shape, which the native routes share."""
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {"error": vars(error.to_record()) | {"type": "rate_limit_error" if error.status == 429 else kind}}


def word_errors(http: HttpRequest, wording: Callable[[TokenlineError], tuple[object, int]]) -> None:
    """From here on, this request's errors get a dialect's own body and status."""
    http.scope["error_wording"] = wording


def error_response(scope: Scope, error: TokenlineError, request_id: str | None = None) -> Response:
    body, status = (
        scope["error_wording"](error) if "error_wording" in scope else (error_body(error), error.status)
    )
    response = json_response(body, status, request_id)
    count_refusal(error)
    if error.status == 401:
        response.headers["www-authenticate"] = "Bearer"
    # Without this the OpenAI SDK retries every 5xx, also a request that will crash again.
    response.headers["x-should-retry"] = str(error.retryable).lower()
    if isinstance(error, Overloaded) or error.status == 503:
        response.headers["retry-after"] = "1"
    return response
