"""HTTP responses that are made from a request's log: at acceptance, in full at the end, or as a stream."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any, TypeVar

from fastapi import Response
from starlette.types import Receive, Scope, Send

from gateway.http.errors import error_response
from gateway.http.writing import json_response
from gateway.streaming.failures import raise_if_failed
from gateway.streaming.sse import KEEP_ALIVE, StreamRenderer, serialize_event
from gateway.streaming.subscription import NumberedEvent, Subscription
from tokenline.errors import TokenlineError
from tokenline.protocol.events import Event, is_terminal

Result = TypeVar("Result")

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


async def unless_disconnected(receive: Receive, work: Coroutine[Any, Any, Result]) -> Result | None:
    """Cancels the work, and gives None, if the client disconnects first."""

    async def wait_for_disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    work_task = asyncio.create_task(work)
    disconnect_task = asyncio.create_task(wait_for_disconnect())
    try:
        await asyncio.wait([work_task, disconnect_task], return_when=asyncio.FIRST_COMPLETED)
        return work_task.result() if work_task.done() else None
    finally:
        work_task.cancel()
        disconnect_task.cancel()


class LogResponse(Response):
    """Closes its subscription when it ends or the client disconnects. A request with no reader pauses."""

    def __init__(self, subscription: Subscription) -> None:
        super().__init__()
        self._subscription = subscription

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await unless_disconnected(receive, self._respond_or_send_error(scope, receive, send))
        finally:
            self._subscription.close()

    async def _respond_or_send_error(self, scope: Scope, receive: Receive, send: Send) -> None:
        response: Response | None
        try:
            response = await self._respond(send)
        except TokenlineError as error:
            response = error_response(scope, error, self._subscription.request_id)
        if response is not None:
            await response(scope, receive, send)

    async def _respond(self, send: Send) -> Response | None:
        """Writes to `send` itself, or returns the response."""
        raise NotImplementedError

    async def _wait_until_accepted(self) -> list[NumberedEvent]:
        """Gives the first events. The HTTP status waits for them, so that a bad prompt gets a 4xx."""
        events: list[NumberedEvent] = []
        while not events:
            events = await self._subscription.next_events()
        _, first_event = events[0]
        raise_if_failed(json.loads(first_event))
        return events


class AcceptedResponse(LogResponse):
    """Answers as soon as the request is accepted."""

    def __init__(self, subscription: Subscription, make_response: Callable[[], Awaitable[Response]]) -> None:
        super().__init__(subscription)
        self._make_response = make_response

    async def _respond(self, send: Send) -> Response:
        await self._wait_until_accepted()
        return await self._make_response()


class FullResponse(LogResponse):
    """Answers with one JSON body, once the request has ended."""

    def __init__(self, subscription: Subscription, make_body: Callable[[list[Event]], object]) -> None:
        super().__init__(subscription)
        self._make_body = make_body
        # By type of event.
        self._first_seen_at: dict[str, float] = {}

    def _extra_headers(self, events: list[Event]) -> Mapping[str, str]:
        return {}

    async def _respond(self, send: Send) -> Response:
        events: list[Event] = []
        while not events or events[-1]["type"] != "done":
            for _, data in await self._subscription.next_events():
                event = json.loads(data)
                events.append(event)
                self._first_seen_at.setdefault(event["type"], time.monotonic())
            if events:
                raise_if_failed(events[-1])
        response = json_response(self._make_body(events), request_id=self._subscription.request_id)
        response.headers.update(self._extra_headers(events))
        return response


class SseResponse(LogResponse):
    """Events up to number `after` are rendered but not sent, which restores the renderer's state."""

    def __init__(
        self,
        subscription: Subscription,
        renderer: StreamRenderer,
        after: int,
        *,
        wait_until_accepted: bool = True,
        extra_headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(subscription)
        self._renderer = renderer
        self._after = after
        self._waits_until_accepted = wait_until_accepted
        self._extra_headers = extra_headers or {}

    async def _respond(self, send: Send) -> None:
        subscription = self._subscription
        events = await self._wait_until_accepted() if self._waits_until_accepted else []
        headers = [*_STREAM_HEADERS, (b"x-request-id", subscription.request_id.encode())]
        headers += [(name.encode(), value.encode()) for name, value in self._extra_headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        chunk = self._serialize(events)
        try:
            while not _ends_the_log(events):
                if chunk:
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
                events = await subscription.next_events()
                keep_alive_due = subscription.pop_keep_alive_due()
                chunk = self._serialize(events)
                # Also when there were events, if none of them has a frame in this dialect.
                if keep_alive_due and not chunk:
                    chunk = KEEP_ALIVE
        except TokenlineError as error:
            # With no id, as it is not in the log: resuming goes on from the event before.
            chunk = self._renderer.error_frame(error).serialize().encode()
        await send({"type": "http.response.body", "body": chunk})

    def _serialize(self, events: list[NumberedEvent]) -> bytes:
        parts = []
        for number, data in events:
            frames = self._renderer.event_frames(data)
            if frames and (number > self._after or is_terminal(data)):
                parts.append(serialize_event(frames, self._subscription.request_id, number))
        return "".join(parts).encode()


def _ends_the_log(events: list[NumberedEvent]) -> bool:
    if not events:
        return False
    _, last_event = events[-1]
    return is_terminal(last_event)
