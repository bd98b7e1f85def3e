"""The events of a batch's rows, as they come."""

import asyncio
from collections.abc import Callable

from gateway.http.pacing import Pacer
from gateway.streaming.subscription import Subscription
from tokenline.errors import TokenlineError
from tokenline.protocol.events import is_terminal

_MAX_QUEUED_EVENTS = 64


class MergedLogs:
    def __init__(self) -> None:
        self._subscriptions: list[Subscription] = []
        self._tasks: list[asyncio.Task[None]] = []
        self._queue: asyncio.Queue[tuple[int, bytes] | TokenlineError] = asyncio.Queue(_MAX_QUEUED_EVENTS)
        # By row, what is set when it is resumed.
        self._paused: dict[int, asyncio.Event] = {}
        self._pacer = Pacer()

    def add_row(self, subscription: Subscription) -> None:
        row_index = len(self._subscriptions)
        self._subscriptions.append(subscription)
        self._tasks.append(asyncio.create_task(self._read(row_index, subscription)))

    async def next_event(self) -> tuple[int, bytes]:
        """With the index of its row."""
        if self._queue.empty():
            self._pacer = Pacer()
        item = await self._queue.get()
        if isinstance(item, TokenlineError):
            raise item
        _, data = item
        if self._pacer.spend(len(data)):
            await self._pacer.wait_for_turn()
        return item

    def pause(self, row_index: int) -> None:
        """The row goes on generating, and its events wait in its log."""
        self._paused.setdefault(row_index, asyncio.Event())

    def resume_unless(self, stays_paused: Callable[[int], bool]) -> None:
        for row_index in list(self._paused):
            if not stays_paused(row_index):
                self._paused.pop(row_index).set()

    def close(self) -> None:
        for task, subscription in zip(self._tasks, self._subscriptions, strict=True):
            task.cancel()
            subscription.close()

    async def _read(self, row_index: int, subscription: Subscription) -> None:
        try:
            while True:
                for _, data in await subscription.next_events():
                    if resumed := self._paused.get(row_index):
                        await resumed.wait()
                    await self._queue.put((row_index, data))
                    if is_terminal(data):
                        return
        except TokenlineError as error:
            await self._queue.put(error)
