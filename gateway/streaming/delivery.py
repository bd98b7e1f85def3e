"""Carries a request's log to one HTTP client, as a stream or as one reply."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Protocol, TypeVar

from fastapi import Response
from starlette.types import Receive, Scope, Send

from gateway.http import error_response, json_response
from gateway.metrics import already_counted
from gateway.request_service import RequestService
from gateway.streaming.subscription import Numbered, Subscription
from tokenline.errors import Cancelled, TokenlineError
from tokenline.protocol.events import Event, error_of, is_terminal

Result = TypeVar("Result")

# No blank line follows: once it has seen an id, the OpenAI SDK parses one as an empty event.
_KEEP_ALIVE = b": keep-alive\n"
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Renderer(Protocol):
    """A dialect's view of a log. It may keep state, since it is shown every event in order."""

    def frames(self, data: bytes) -> list[str]:
        """The `data:` lines that a logged event becomes, each one line of ASCII."""

    def failure(self, error: TokenlineError) -> str:
        """The line for a stream that breaks while its request may live on."""


def raise_if_failed(event: Event) -> None:
    if event["type"] == "error":
        error = error_of(event)
        already_counted.add(error)
        raise error
    if event["type"] == "done" and event["state"] == "cancelled":
        raise Cancelled("The request was cancelled.")


async def unless_disconnected(receive: Receive, work: Coroutine[Any, Any, Result]) -> Result | None:
    """Cancels the work, and gives None, if the client goes first."""

    async def disconnection() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    task, departure = asyncio.create_task(work), asyncio.create_task(disconnection())
    try:
        await asyncio.wait([task, departure], return_when=asyncio.FIRST_COMPLETED)
        return task.result() if task.done() else None
    finally:
        task.cancel()
        departure.cancel()


class Delivery(Response):
    """Stops when the client goes, which is how the request learns that it has no reader."""

    def __init__(self, desk: RequestService, follower: Subscription) -> None:
        super().__init__()
        self._desk = desk
        self.follower = follower
        self.extra_headers: dict[str, str] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await unless_disconnected(receive, self._deliver_or_refuse(scope, receive, send))
        finally:
            self._desk.feed.unfollow(self.follower)

    async def _deliver_or_refuse(self, scope: Scope, receive: Receive, send: Send) -> None:
        response: Response | None
        try:
            response = await self.deliver(send)
        except TokenlineError as error:
            response = error_response(scope, error, self.follower.request_id)
        if response is not None:
            await response(scope, receive, send)

    async def deliver(self, send: Send) -> Response | None:
        """Writes to `send` itself, or returns the response."""
        raise NotImplementedError

    async def accepted(self) -> list[Numbered]:
        """The first events. The HTTP status waits for them, so that a bad prompt gets a 4xx."""
        while not (events := await self.follower.next_events()):
            pass
        raise_if_failed(json.loads(events[0][1]))
        return events


class Acceptance(Delivery):
    """Answers as soon as the request is accepted."""

    def __init__(
        self, desk: RequestService, follower: Subscription, reply: Callable[[], Awaitable[Response]]
    ) -> None:
        super().__init__(desk, follower)
        self._reply = reply

    async def deliver(self, send: Send) -> Response:
        await self.accepted()
        return await self._reply()


class WholeReply(Delivery):
    def __init__(
        self, desk: RequestService, follower: Subscription, render: Callable[[list[Event]], object]
    ) -> None:
        super().__init__(desk, follower)
        self._render = render
        # When each type of event was first seen.
        self.seen_at: dict[str, float] = {}

    async def deliver(self, send: Send) -> Response:
        events: list[Event] = []
        while not events or events[-1]["type"] != "done":
            for _, data in await self.follower.next_events():
                events.append(json.loads(data))
                self.seen_at.setdefault(events[-1]["type"], time.monotonic())
            if events:
                raise_if_failed(events[-1])
        response = json_response(self._render(events), request_id=self.follower.request_id)
        response.headers.update(self.extra_headers)
        return response


class EventStream(Delivery):
    """Events up to `after` are rendered but not sent, which puts the renderer where it was."""

    def __init__(
        self,
        desk: RequestService,
        follower: Subscription,
        renderer: Renderer,
        after: int,
        await_acceptance: bool = True,
    ) -> None:
        super().__init__(desk, follower)
        self._renderer = renderer
        self._after = after
        self._await_acceptance = await_acceptance

    async def deliver(self, send: Send) -> None:
        events = await self.accepted() if self._await_acceptance else []
        headers = [*_STREAM_HEADERS, (b"x-request-id", self.follower.request_id.encode())]
        headers += [(name.encode(), value.encode()) for name, value in self.extra_headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        body = self._render(events)
        try:
            while not (events and is_terminal(events[-1][1])):
                if body:
                    await send({"type": "http.response.body", "body": body, "more_body": True})
                events = await self.follower.next_events()
                # Events that render as nothing are no sign of life to the client.
                nudged = self.follower.take_nudge()
                body = self._render(events) or _KEEP_ALIVE * nudged
        except TokenlineError as error:
            # With no id, as it is not in the log: resuming goes on from the event before.
            body = f"data: {self._renderer.failure(error)}\n\n".encode()
        await send({"type": "http.response.body", "body": body})

    def _render(self, events: list[Numbered]) -> bytes:
        parts = []
        for number, data in events:
            frames = self._renderer.frames(data)
            if frames and (number > self._after or is_terminal(data)):
                parts += [f"data: {frame}\n\n" for frame in frames[:-1]]
                parts.append(f"id: {self.follower.request_id}:{number}\ndata: {frames[-1]}\n\n")
        return "".join(parts).encode()
