"""One reader's place in one request's log."""

import asyncio
import time
from contextlib import suppress

from tokenline.errors import RequestLost, TokenlineError, Unavailable
from tokenline.protocol.events import is_terminal
from tokenline.store.connection import AsyncStore
from tokenline.store.operations import ENDED_STATES, Read, Renewal

# A client that falls further behind than this catches up from Redis.
BUFFERED_EVENTS = 512

Numbered = tuple[int, bytes]


class Subscription:
    def __init__(self, store: AsyncStore, request_id: str, after: int) -> None:
        self.request_id = request_id
        self.since = time.monotonic()
        # False while the request is still being created, when its absence means nothing.
        self.recorded = False
        self.ended = False
        self._store = store
        self._cursor = after
        self._buffer: list[Numbered] = []
        self._behind = False
        self._nudged = False
        self._error: TokenlineError | None = None
        self._changed = asyncio.Event()

    def offer(self, first: int, events: list[bytes]) -> None:
        """Takes events that are known to be in the log, in any order and any number of times."""
        if self.ended or not events:
            return
        if first > self._cursor + 1 or len(self._buffer) >= BUFFERED_EVENTS:
            self._behind = True
        else:
            # If Redis lost its tail, a request can end at a number that was already passed on.
            self.ended = is_terminal(events[-1])
            skipped = min(self._cursor + 1 - first, len(events) - self.ended)
            self._buffer += enumerate(events[skipped:], first + skipped)
            self._cursor = max(self._cursor, first + len(events) - 1)
        self._changed.set()

    def compare(self, record: Renewal | None) -> None:
        """Catches what no announcement brought."""
        if record is None:
            self.fail(RequestLost(f"Request {self.request_id} is no longer in Redis."))
        elif record.event_count > self._cursor:
            self.catch_up()
        elif record.state in ENDED_STATES and not self.ended:
            self._cursor = record.event_count - 1
            self.catch_up()

    def catch_up(self) -> None:
        self._behind = True
        self._changed.set()

    def fail(self, error: TokenlineError) -> None:
        self._error = self._error or error
        self._changed.set()

    def nudge(self) -> None:
        """Makes a waiting `next_events` return, so that the client can be sent a keep-alive."""
        self._nudged = True
        self._changed.set()

    def take_nudge(self) -> bool:
        nudged, self._nudged = self._nudged, False
        return nudged

    async def next_events(self) -> list[Numbered]:
        """May be empty. Raises when the log cannot be followed any further."""
        if not (self._buffer or self._behind or self._error):
            self._changed.clear()
            await self._changed.wait()
        if self._behind and not self._buffer:
            await self._read_log()
        if self._error and not self._buffer:
            raise self._error
        events, self._buffer = self._buffer, []
        return events

    async def _read_log(self) -> None:
        self._behind = False
        first = self._cursor + 1
        # Once Redis is back, the next comparison comes here again.
        with suppress(Unavailable):
            page = await self._store.run(Read(self.request_id, first, BUFFERED_EVENTS))
            if page is None:
                self.compare(None)
            elif page.events:
                self.offer(first, page.events)
                self._behind |= page.event_count > self._cursor
            elif page.state in ENDED_STATES and page.event_count >= first:
                self.fail(RequestLost(f"The log of request {self.request_id} is no longer in Redis."))
