"""What every HTTP request passes on its way in: the key check, a span, and a line in the log."""

import logging
import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gateway.callers import Callers
from gateway.http import error_response
from gateway.page.routes import FILES
from tokenline.errors import Unauthorized
from tokenline.runtime.logs import with_request_id
from tokenline.runtime.tracing import Span

logger = logging.getLogger(__name__)

OPEN_PATHS = {"/health", "/health/live", "/v2/health/live", "/v2/health/ready", "/metrics", *FILES}


class AuthMiddleware:
    def __init__(self, app: ASGIApp, callers: Callers) -> None:
        self._app = app
        self._callers = callers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        method, path = scope["method"], scope["path"]
        if method == "GET" and path in OPEN_PATHS:
            return await self._app(scope, receive, send)
        headers, started = Headers(scope=scope), time.monotonic()
        app, span, status, request_id = self._app, Span(), None, None
        try:
            span = self._callers.admit(headers, traced=method == "POST")
        except Unauthorized as error:
            app = error_response(scope, error)

        async def watch(message: Message) -> None:
            nonlocal status, request_id
            if message["type"] == "http.response.start":
                status, request_id = message["status"], Headers(raw=message["headers"]).get("x-request-id")
            await send(message)

        try:
            await app(scope, receive, watch)
        finally:
            span.end(request_id, status)
            level = logging.DEBUG if method == "GET" and status == 200 else logging.INFO
            # The route's pattern, since the rest of a URL is whatever the client wrote.
            route = getattr(scope.get("route"), "path", "-")
            seconds = time.monotonic() - started
            logger.log(
                level,
                "%s %s %s in %.2f s",
                method,
                route,
                status or "left",
                seconds,
                extra=with_request_id(request_id),
            )
