"""Keeps a burst of new work from holding up open streams and health checks."""

import asyncio

from starlette.types import ASGIApp, Receive, Scope, Send

_POSTS_PER_PAUSE = 2
_PAUSE_SECONDS = 0.001


class ThrottleMiddleware:
    """Lets a few POSTs in, then gives the event loop a moment for everything else."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._permits = asyncio.Semaphore(_POSTS_PER_PAUSE)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "POST":
            await self._permits.acquire()
            asyncio.get_running_loop().call_later(_PAUSE_SECONDS, self._permits.release)
        await self._app(scope, receive, send)
