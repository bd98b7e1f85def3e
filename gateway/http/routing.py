"""How a route is declared. Routing, the key check and /openapi.json all follow from the declaration."""

from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from fastapi import APIRouter, Depends, Response
from fastapi import Request as HttpRequest
from pydantic import BaseModel
from starlette.types import Scope

from gateway.auth import Authenticator, Keys
from gateway.http.errors import ErrorFormat, set_error_format

Handler = Callable[..., Awaitable[Response]]
Decorator = Callable[[Handler], Handler]
# The JSON Schema type of each query parameter.
QueryTypes = Mapping[str, Literal["boolean", "integer", "string"]]


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    # Handlers parse the body and the query themselves, so that errors come in the dialect's format.
    body: type[BaseModel] | None = None
    query: QueryTypes = field(default_factory=dict)
    # Whether it honours Idempotency-Key and Last-Event-ID.
    resumable: bool = False
    # Only a path with no parameters can do without a key.
    needs_key: bool = True
    keys: Keys = "api"
    in_openapi: bool = True
    # The values of each path parameter, for a route that a catch-all handler serves.
    path_choices: Mapping[str, Sequence[str]] = field(default_factory=dict)


class Router:
    """The routes of one dialect. Their errors have OpenAI's format unless `error_format` is given.

    `claims` tells the dialect's calls before they are routed. Those get its format for any error, such as a
    wrong key or path, and their id in `request_id_header` too.

    A handler's name and docstring are public: they become the route's id and description in /openapi.json.
    """

    def __init__(
        self,
        prefix: str = "",
        error_format: ErrorFormat | None = None,
        *,
        claims: Callable[[Scope], bool] | None = None,
        request_id_header: str | None = None,
    ) -> None:
        self.prefix = prefix
        self.error_format = error_format
        self.claims = claims
        self.request_id_header = request_id_header
        self.routes: list[Route] = []
        dependencies = [_use_error_format(error_format)] if error_format else []
        self.handlers = APIRouter(dependencies=dependencies)
        # Servers that the gateway runs beside HTTP for this dialect, such as one for gRPC. Cancelling one
        # makes it drain.
        self.other_transports: list[Callable[[Authenticator], Coroutine[Any, Any, None]]] = []

    def get(
        self,
        path: str,
        *,
        query: QueryTypes | None = None,
        needs_key: bool = True,
        keys: Keys = "api",
        in_openapi: bool = True,
    ) -> Decorator:
        route = Route(
            "GET",
            self.prefix + path,
            query=query or {},
            needs_key=needs_key,
            keys=keys,
            in_openapi=in_openapi,
        )
        return self._declare(route)

    def post(
        self, path: str, *, body: type[BaseModel] | None = None, resumable: bool = False, keys: Keys = "api"
    ) -> Decorator:
        return self._declare(Route("POST", self.prefix + path, body=body, resumable=resumable, keys=keys))

    def put(self, path: str, *, body: type[BaseModel], keys: Keys = "api") -> Decorator:
        return self._declare(Route("PUT", self.prefix + path, body=body, keys=keys))

    def delete(self, path: str, *, keys: Keys = "api") -> Decorator:
        return self._declare(Route("DELETE", self.prefix + path, keys=keys))

    def catch_all(self, path: str, routes: list[Route]) -> Decorator:
        """For a handler that tells these routes apart itself, where path patterns cannot."""
        self.routes += routes
        methods = sorted({route.method for route in routes})
        return self.handlers.api_route(self.prefix + path, methods=methods, include_in_schema=False)

    def _declare(self, route: Route) -> Decorator:
        self.routes.append(route)
        return self.handlers.api_route(route.path, methods=[route.method], include_in_schema=route.in_openapi)


def _use_error_format(error_format: ErrorFormat) -> Any:
    async def before_handler(http: HttpRequest) -> None:
        set_error_format(http.scope, error_format)

    return Depends(before_handler)
