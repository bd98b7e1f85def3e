"""HTTP responses that are made from a request's log: at acceptance, in full at the end, or as a stream."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any, TypeVar

from fastapi import Response
from starlette.types import Receive, Scope, Send

from gateway.http.accepted import Origin, parse_event
from gateway.http.errors import error_response
from gateway.http.long_json import JsonTemplate
from gateway.http.pacing import Pacer
from gateway.http.renderers import BodyRenderer, LongFrame, StreamRenderer
from gateway.http.spool import Spool
from gateway.http.writing import BodyWriter, long_json_response
from gateway.streaming.failures import raise_if_failed
from gateway.streaming.sse import KEEP_ALIVE, serialize_event
from gateway.streaming.subscription import NumberedEvent, Subscription
from tokenline.errors import TokenlineError
from tokenline.protocol.events import Event, is_terminal

# Makes a response, which may be read from the spool as it is sent.
MakeResponse = Callable[[Spool], Awaitable[Response]]
# Takes a request's id, and the number of the last event to leave out.
Subscribe = Callable[[str, int], Awaitable[Subscription]]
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


class _InterruptibleResponse(Response):
    """Stops its work if the client disconnects, and then, or at its end, frees what it holds."""

    def __init__(self, spool: Spool, request_id: str | None = None) -> None:
        super().__init__()
        self._spool = spool
        self._request_id = request_id

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await unless_disconnected(receive, self._respond_or_send_error(scope, receive, send))
        finally:
            self._close()

    async def _respond_or_send_error(self, scope: Scope, receive: Receive, send: Send) -> None:
        response: Response | None
        try:
            response = await self._respond(send)
        except TokenlineError as error:
            response = error_response(scope, error, self._request_id)
        if response is not None:
            await response(scope, receive, send)

    async def _respond(self, send: Send) -> Response | None:
        """Writes to `send` itself, or returns the response."""
        raise NotImplementedError

    def _close(self) -> None:
        self._spool.close()


class DeferredResponse(_InterruptibleResponse):
    """For a response that may take long to make or to send."""

    def __init__(self, make_response: MakeResponse) -> None:
        super().__init__(Spool())
        self._make_response = make_response

    async def _respond(self, send: Send) -> Response:
        return await self._make_response(self._spool)


class LogResponse(_InterruptibleResponse):
    """Closes its subscription when it ends or the client disconnects. A request with no reader pauses."""

    def __init__(self, subscription: Subscription, spool: Spool) -> None:
        super().__init__(spool, subscription.request_id)
        self._subscription = subscription
        self._origin = Origin()

    def _close(self) -> None:
        super()._close()
        self._subscription.close()

    async def _wait_until_accepted(self) -> list[NumberedEvent]:
        """Gives the first events. The HTTP status waits for them, so that a bad prompt gets a 4xx."""
        events: list[NumberedEvent] = []
        while not events:
            events = await self._subscription.next_events()
        _, data = events[0]
        first_event = parse_event(data)
        raise_if_failed(first_event)
        self._origin = self._origin.after(first_event)
        return events


class AcceptedResponse(LogResponse):
    """Answers as soon as the request is accepted."""

    def __init__(self, subscription: Subscription, make_response: MakeResponse) -> None:
        super().__init__(subscription, Spool())
        self._make_response = make_response

    async def _respond(self, send: Send) -> Response:
        await self._wait_until_accepted()
        response = await self._make_response(self._spool)
        response.headers.update(self._origin.headers)
        return response


class FullResponse(LogResponse):
    """Answers with one JSON body, once the request has ended. It renders each event as that comes."""

    def __init__(self, subscription: Subscription, renderer: BodyRenderer) -> None:
        super().__init__(subscription, renderer.spool)
        self._renderer = renderer
        # By type of event.
        self._first_seen_at: dict[str, float] = {}

    def _extra_headers(self, done: Event) -> Mapping[str, str]:
        return {}

    async def _respond(self, send: Send) -> Response:
        done = await self._apply_events()
        response = await long_json_response(self._renderer.body(), request_id=self._request_id)
        response.headers.update(self._extra_headers(done))
        response.headers.update(self._origin.headers)
        return response

    async def _apply_events(self) -> Event:
        """Gives the last one."""
        while True:
            events = await self._subscription.next_events()
            pacer = Pacer()
            for _, data in events:
                event = parse_event(data)
                self._origin = self._origin.after(event)
                if event["type"] not in self._first_seen_at:
                    # An event that tells of a failure is the only one of its type.
                    raise_if_failed(event)
                    self._first_seen_at[event["type"]] = time.monotonic()
                self._renderer.apply(event)
                if event["type"] == "done":
                    return event
                if pacer.spend(len(data)):
                    await pacer.wait_for_turn()


class SseResponse(LogResponse):
    """Events up to number `after` are not sent, but they restore the renderer's state.

    For a renderer whose state needs only the first event, give `resubscribe`: the others are then not read.
    """

    def __init__(
        self,
        subscription: Subscription,
        renderer: StreamRenderer,
        after: int,
        *,
        wait_until_accepted: bool = True,
        extra_headers: Mapping[str, str] | None = None,
        resubscribe: Subscribe | None = None,
    ) -> None:
        super().__init__(subscription, renderer.spool)
        self._renderer = renderer
        self._after = after
        self._waits_until_accepted = wait_until_accepted
        self._extra_headers = extra_headers or {}
        self._resubscribe = resubscribe

    async def _respond(self, send: Send) -> None:
        events = await self._wait_until_accepted() if self._waits_until_accepted else []
        await self._jump_to_unsent_events(events)
        subscription = self._subscription
        headers = [*_STREAM_HEADERS, (b"x-request-id", subscription.request_id.encode())]
        other_headers = {**self._extra_headers, **self._origin.headers}
        headers += [(name.encode(), value.encode()) for name, value in other_headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        writer = BodyWriter(send)
        try:
            await self._write_events(events, writer)
            while not _ends_the_log(events):
                await writer.flush()
                events = await subscription.next_events()
                keep_alive_due = subscription.pop_keep_alive_due()
                has_written = await self._write_events(events, writer)
                # Also when there were events, if none of them has a frame in this dialect.
                if keep_alive_due and not has_written:
                    await writer.write(KEEP_ALIVE)
        except TokenlineError as error:
            # With no id, as it is not in the log: resuming goes on from the event before.
            await writer.end(self._renderer.error_frame(error).serialize().encode())
        else:
            await writer.end()

    async def _jump_to_unsent_events(self, first_events: list[NumberedEvent]) -> None:
        if self._resubscribe and len(first_events) < self._after and not _ends_the_log(first_events):
            from_the_start = self._subscription
            self._subscription = await self._resubscribe(from_the_start.request_id, self._after)
            from_the_start.close()

    async def _write_events(self, events: list[NumberedEvent], writer: BodyWriter) -> bool:
        """Whether any of them had a frame to send."""
        has_written = False
        for number, data in events:
            if number > self._after or is_terminal(data):
                frames = self._renderer.event_frames(data)
            else:
                self._renderer.skip(data)
                frames = []
            if not frames:
                await writer.write(b"", bytes_parsed=len(data))
                continue
            has_written = True
            text = serialize_event(frames, self._subscription.request_id, number)
            long_values = []
            for frame in frames:
                if isinstance(frame, LongFrame):
                    long_values += frame.long_values
            if long_values:
                for chunk in JsonTemplate(text, long_values).chunks():
                    await writer.write(chunk)
            else:
                await writer.write(text.encode(), bytes_parsed=len(data))
        return has_written


def _ends_the_log(events: list[NumberedEvent]) -> bool:
    if not events:
        return False
    _, last_event = events[-1]
    return is_terminal(last_event)
