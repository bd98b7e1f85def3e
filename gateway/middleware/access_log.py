"""Records how each HTTP request ended: in a log line, and in its span if it has one."""

import logging
import time
from collections.abc import Container

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenline.runtime.logs import with_request_id
from tokenline.runtime.tracing import Span

logger = logging.getLogger(__name__)

_SPAN_KEY = "tokenline.span"


def end_span_with_response(scope: Scope, span: Span) -> None:
    scope[_SPAN_KEY] = span


class AccessLogMiddleware:
    def __init__(self, app: ASGIApp, unlogged_routes: Container[tuple[str, str]]) -> None:
        self._app = app
        self._unlogged_routes = unlogged_routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (scope["method"], scope["path"]) in self._unlogged_routes:
            return await self._app(scope, receive, send)
        started_at = time.monotonic()
        status: int | None = None
        request_id: str | None = None

        async def record_and_send(message: Message) -> None:
            nonlocal status, request_id
            if message["type"] == "http.response.start":
                status = message["status"]
                request_id = Headers(raw=message["headers"]).get("x-request-id")
            await send(message)

        try:
            await self._app(scope, receive, record_and_send)
        finally:
            if _SPAN_KEY in scope:
                scope[_SPAN_KEY].end(request_id, status)
            _log(scope, status, request_id, seconds=time.monotonic() - started_at)


def _log(scope: Scope, status: int | None, request_id: str | None, seconds: float) -> None:
    method = scope["method"]
    level = logging.DEBUG if method == "GET" and status == 200 else logging.INFO
    # The route's pattern, since the rest of a URL is whatever the client wrote.
    route = getattr(scope.get("route"), "path", "-")
    outcome = status or "disconnected"
    logger.log(
        level, "%s %s %s in %.2f s", method, route, outcome, seconds, extra=with_request_id(request_id)
    )
