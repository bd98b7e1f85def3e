"""Keeps a burst of new work from holding up open streams and health checks, or from filling the memory."""

import asyncio
import gc
from collections.abc import Callable
from functools import partial

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gateway.auth import Caller, current_caller
from gateway.middleware.byte_budget import ByteBudget
from gateway.middleware.uploads import Upload, Uploads
from gateway.turns import LARGE_BYTES, has_large_body, take_turn_if_large
from tokenline.schemas.limits import MAX_BODY_BYTES

_POSTS_PER_PAUSE = 2
_PAUSE_SECONDS = 0.001
# A body up to this size is read at once, and never waits behind a larger one.
_SMALL_BODY_BYTES = LARGE_BYTES
# Any request takes about as long to submit as this much takes to parse.
_MIN_COST_BYTES = 4 << 10
# Lets long chats be parsed beside a body of the largest size.
_SPARE_BYTES = 2 << 20
_BODY_BYTES_PER_COLLECTION = 12 << 20


class ThrottleMiddleware:
    """Lets a few POSTs in, then gives the event loop a moment for everything else.

    It also decides when each body is read, and when its route may begin to parse it.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._permits = asyncio.Semaphore(_POSTS_PER_PAUSE)
        self._budgets = _BodyBudgets()
        self._uncollected_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            return await self._app(scope, receive, send)
        await self._permits.acquire()
        asyncio.get_running_loop().call_later(_PAUSE_SECONDS, self._permits.release)
        body = _ThrottledBody(self._budgets, scope, receive, send)
        try:
            await self._app(scope, body.receive, body.send)
        finally:
            body.release()
            if body.size > _SMALL_BODY_BYTES:
                self._note_garbage(body.size)

    def _note_garbage(self, num_bytes: int) -> None:
        """An error's traceback holds its request in a cycle, and the collector goes by objects, not bytes."""
        self._uncollected_bytes += num_bytes
        if self._uncollected_bytes > _BODY_BYTES_PER_COLLECTION:
            self._uncollected_bytes = 0
            asyncio.get_running_loop().call_later(_PAUSE_SECONDS, gc.collect)


class _BodyBudgets:
    def __init__(self) -> None:
        self.uploads = Uploads()
        # Held for one pause. Requests that were let in one by one can still end their bodies together.
        self.small = ByteBudget(capacity=2 * _SMALL_BODY_BYTES, share=2 * _SMALL_BODY_BYTES)
        # Held until the route is done with the body, which when parsed can be 12 times its size.
        self.large = ByteBudget(
            capacity=2 * MAX_BODY_BYTES + _SPARE_BYTES, share=MAX_BODY_BYTES + _SPARE_BYTES
        )


class _ThrottledBody:
    """The route is taken to be done with a body when it answers, or listens for a disconnect."""

    def __init__(self, budgets: _BodyBudgets, scope: Scope, receive: Receive, send: Send) -> None:
        self._budgets = budgets
        self._receive = receive
        self._send = send
        self._tenant = current_caller.get(Caller()).tenant
        content_length = Headers(scope=scope).get("content-length", "")
        self._declared_size = int(content_length) if content_length.isdecimal() else 0
        self.size = 0
        self._has_ended = False
        self._upload: Upload | None = None
        self._release_budget: Callable[[], None] | None = None

    async def receive(self) -> Message:
        if self._has_ended:
            self.release()
            return await self._receive()
        if self._upload is None and max(self.size, self._declared_size) > _SMALL_BODY_BYTES:
            self._upload = self._budgets.uploads.begin(self._tenant)
        message = await (self._upload.receive(self._receive) if self._upload else self._receive())
        self.size += len(message.get("body", b""))
        self._has_ended = not message.get("more_body", False)
        # A body that is over the limit will be refused unparsed.
        if self._has_ended and message["type"] == "http.request" and self.size <= MAX_BODY_BYTES:
            await self._wait_to_parse()
        return message

    async def send(self, message: Message) -> None:
        self.release()
        await self._send(message)

    def release(self) -> None:
        self._end_upload()
        if self._release_budget:
            self._release_budget()
            self._release_budget = None

    async def _wait_to_parse(self) -> None:
        is_large = self.size > _SMALL_BODY_BYTES
        has_large_body.set(is_large)
        if is_large:
            large = self._budgets.large
            await large.acquire(self._tenant, self.size)
            self._release_budget = partial(large.release, self._tenant, self.size)
            self._end_upload()
        else:
            small = self._budgets.small
            cost = max(self.size, _MIN_COST_BYTES)
            await small.acquire(self._tenant, cost)
            asyncio.get_running_loop().call_later(_PAUSE_SECONDS, small.release, self._tenant, cost)
        await take_turn_if_large()

    def _end_upload(self) -> None:
        if self._upload:
            self._upload.end()
            self._upload = None
