"""Checks the key of every HTTP request that is not for a public route."""

from starlette.datastructures import Headers
from starlette.routing import compile_path
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.auth import Authenticator, Keys
from gateway.http.errors import error_response
from gateway.http.routing import Route
from gateway.middleware.access_log import end_span_with_response
from tokenline.errors import Unauthorized


class AuthMiddleware:
    """Runs before routing, so that a path which does not exist needs a key too."""

    def __init__(self, app: ASGIApp, authenticator: Authenticator, routes: list[Route]) -> None:
        self._app = app
        self._authenticator = authenticator
        self._public_routes = {(route.method, route.path) for route in routes if not route.needs_key}
        # By the router's own patterns, so that no path reaches one of them with another kind of key.
        self._routes_for_admins = [
            (route, compile_path(route.path)[0]) for route in routes if route.keys != "api"
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        method = scope["method"]
        if (method, scope["path"]) not in self._public_routes:
            keys = self._keys_for(method, scope["path"])
            try:
                span = self._authenticator.authenticate(Headers(scope=scope), method == "POST", keys)
            except Unauthorized as error:
                return await error_response(scope, error)(scope, receive, send)
            end_span_with_response(scope, span)
        await self._app(scope, receive, send)

    def _keys_for(self, method: str, path: str) -> Keys:
        for route, pattern in self._routes_for_admins:
            if route.method == method and pattern.match(path):
                return route.keys
        return "api"
