"""One reader's position in one request's log."""

import asyncio
import time
from collections.abc import Callable

from tokenline.errors import RequestLost, TokenlineError, Unavailable
from tokenline.protocol.events import is_terminal
from tokenline.store.connection import AsyncStore
from tokenline.store.operations import ENDED_STATES, Read, Renewal

# A client that falls further behind than this catches up from Redis.
BUFFERED_EVENTS = 512

# An event's number in the log, counted from 1, and its JSON.
NumberedEvent = tuple[int, bytes]


class Subscription:
    def __init__(
        self,
        store: AsyncStore,
        request_id: str,
        after: int,
        on_close: Callable[["Subscription"], None] | None = None,
    ) -> None:
        self.request_id = request_id
        # The name that replies have. Only `RequestService.submit` sets it.
        self.model_name = ""
        self.created_at = time.monotonic()
        # False while the request is still being created, when its absence from Redis means nothing.
        self.is_stored = False
        self.ended = False
        self._store = store
        self._on_close = on_close
        # The number of the last event that was buffered.
        self._cursor = after
        self._buffer: list[NumberedEvent] = []
        self._behind = False
        self._keep_alive_due = False
        self._error: TokenlineError | None = None
        self._changed = asyncio.Event()

    def close(self) -> None:
        if self._on_close:
            self._on_close(self)

    def push(self, first: int, events: list[bytes]) -> None:
        """Takes logged events from number `first` on, in any order and any number of times."""
        if self.ended or not events:
            return
        if first > self._cursor + 1 or len(self._buffer) >= BUFFERED_EVENTS:
            self._behind = True
        else:
            num_seen = self._cursor + 1 - first
            self.ended = is_terminal(events[-1])
            if self.ended:
                # If Redis lost its tail, a request can end at a number that was already passed on.
                num_seen = min(num_seen, len(events) - 1)
            self._buffer += enumerate(events[num_seen:], first + num_seen)
            self._cursor = max(self._cursor, first + len(events) - 1)
        self._changed.set()

    def reconcile(self, renewal: Renewal | None) -> None:
        """Compares with what Redis holds, since published events can be lost."""
        if renewal is None:
            self._fail_as_lost()
        elif renewal.event_count > self._cursor:
            self.catch_up()
        elif renewal.state in ENDED_STATES and not self.ended:
            # The cursor is at or past the log's end, so go back for the terminal event.
            self._cursor = renewal.event_count - 1
            self.catch_up()

    def catch_up(self) -> None:
        """Makes `next_events` read from the log."""
        self._behind = True
        self._changed.set()

    def fail(self, error: TokenlineError) -> None:
        self._error = self._error or error
        self._changed.set()

    def request_keep_alive(self) -> None:
        """Makes a waiting `next_events` return, so that the client can be sent a keep-alive."""
        self._keep_alive_due = True
        self._changed.set()

    def pop_keep_alive_due(self) -> bool:
        was_due = self._keep_alive_due
        self._keep_alive_due = False
        return was_due

    async def next_events(self) -> list[NumberedEvent]:
        """May be empty. Raises when the log cannot be read any further."""
        if not (self._buffer or self._behind or self._error):
            self._changed.clear()
            await self._changed.wait()
        if self._behind and not self._buffer:
            await self._read_log()
        if self._error and not self._buffer:
            raise self._error
        events = self._buffer
        self._buffer = []
        return events

    async def _read_log(self) -> None:
        self._behind = False
        first = self._cursor + 1
        try:
            page = await self._store.run(Read(self.request_id, first, BUFFERED_EVENTS))
        except Unavailable:
            # Once Redis is back, the next `reconcile` leads here again.
            return
        except TokenlineError as error:
            self.fail(error)
            return
        if page is None:
            self._fail_as_lost()
        elif page.events:
            self.push(first, page.events)
            if page.event_count > self._cursor:
                self._behind = True
        elif page.state in ENDED_STATES and page.event_count >= first:
            self.fail(RequestLost(f"The log of request {self.request_id} is no longer in Redis."))

    def _fail_as_lost(self) -> None:
        self.fail(RequestLost(f"Request {self.request_id} is no longer in Redis."))
