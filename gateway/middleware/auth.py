"""Checks the API key of every HTTP request that is not for a public route."""

from collections.abc import Container

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.auth import Authenticator
from gateway.http.errors import error_response
from gateway.middleware.access_log import end_span_with_response
from tokenline.errors import Unauthorized


class AuthMiddleware:
    """Runs before routing, so that a path which does not exist needs a key too."""

    def __init__(
        self, app: ASGIApp, authenticator: Authenticator, public_routes: Container[tuple[str, str]]
    ) -> None:
        self._app = app
        self._authenticator = authenticator
        self._public_routes = public_routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        method = scope["method"]
        if (method, scope["path"]) not in self._public_routes:
            try:
                span = self._authenticator.authenticate(Headers(scope=scope), traced=method == "POST")
            except Unauthorized as error:
                return await error_response(scope, error)(scope, receive, send)
            end_span_with_response(scope, span)
        await self._app(scope, receive, send)
