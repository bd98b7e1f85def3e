"""Makes a reply look as its client expects, even one that is sent before a route is chosen."""

import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gateway.http.errors import set_error_format
from gateway.http.routing import Router
from tokenline.protocol.http_headers import SERVER_HEADER


class DialectMiddleware:
    def __init__(self, app: ASGIApp, routers: list[Router]) -> None:
        self._app = app
        self._claims = [(router.claims, router) for router in routers if router.claims]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        router = next((router for claims, router in self._claims if claims(scope)), None)
        if router and router.error_format:
            set_error_format(scope, router.error_format)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = [*message["headers"], (SERVER_HEADER.encode(), b"true")]
                if router and router.request_id_header:
                    # Such clients expect an id on every reply, also on one that made no request.
                    request_id = Headers(raw=headers).get("x-request-id") or secrets.token_hex(16)
                    headers.append((router.request_id_header.encode(), request_id.encode()))
                message["headers"] = headers
            await send(message)

        await self._app(scope, receive, send_with_headers)
