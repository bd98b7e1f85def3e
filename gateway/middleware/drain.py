"""Lets open HTTP requests finish while the gateway stops, and refuses new ones."""

import asyncio

from fastapi import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.http.errors import error_response
from gateway.http.writing import json_response
from tokenline.errors import Unavailable

_HEALTH_PATHS = ("/health", "/v2/health/ready")
# A failed liveness probe would get the gateway killed in the middle of its drain.
_ALWAYS_SERVED_PATHS = ("/health/live", "/v2/health/live", "/metrics")


class HttpDrain:
    """Counts the open requests. Idle connections are not among them."""

    def __init__(self) -> None:
        self.has_begun = False
        self._num_open = 0
        self._is_empty = asyncio.Event()
        self._is_empty.set()

    def add_request(self) -> None:
        self._num_open += 1
        self._is_empty.clear()

    def remove_request(self) -> None:
        self._num_open -= 1
        if not self._num_open:
            self._is_empty.set()

    async def wait_until_empty(self) -> None:
        await self._is_empty.wait()


class DrainMiddleware:
    def __init__(self, app: ASGIApp, drain: HttpDrain) -> None:
        self._app = app
        self._drain = drain

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._drain.has_begun and not _is_served_while_draining(scope["path"]):
            return await _refusal(scope)(scope, receive, send)
        self._drain.add_request()
        try:
            await self._app(scope, receive, send)
        finally:
            self._drain.remove_request()


def _is_served_while_draining(path: str) -> bool:
    return path in _ALWAYS_SERVED_PATHS or path.endswith("/cancel")


def _refusal(scope: Scope) -> Response:
    if scope["path"] in _HEALTH_PATHS:
        response = json_response({"status": "draining"}, 503)
    else:
        response = error_response(scope, Unavailable("This gateway is stopping. Send the request again."))
    # So that the retry opens a new connection, which reaches another gateway.
    response.headers["connection"] = "close"
    return response
