"""The link to the broker for a stage that runs an asyncio loop."""

import asyncio
import os
from collections.abc import Callable
from typing import Any

import zmq
import zmq.asyncio

from tokenline.protocol.messages import BROKER, Message, StageStatus
from tokenline.runtime.broker_link import BaseBrokerLink
from tokenline.runtime.stage import Stage


class AsyncBrokerLink(BaseBrokerLink):
    """Awaits the socket's descriptor. A `zmq.asyncio.Socket` would use the socket outside the lock.

    The descriptor is edge-triggered, and any use of the socket can consume the edge. So `receive` asks the
    socket before it waits, and `send` asks it afterwards. The heartbeat thread need not: it sends only when
    a heartbeat is due, and that is also when the wait ends.
    """

    def __init__(self, stage: Stage, status: Callable[[], StageStatus]) -> None:
        super().__init__(stage, status)
        with self._lock:
            # A copy, since the goodbye closes the socket while the loop may still be watching it.
            descriptor = os.dup(self._socket.fileno())
        self._poller = zmq.asyncio.Poller()
        self._poller.register(descriptor, zmq.POLLIN)
        self._poll: asyncio.Future[Any] | None = None

    def send(self, message: Message, to: str = BROKER) -> None:
        super().send(message, to)
        if self._poll is not None and self._has_input():
            self._poll.cancel()

    async def receive(self) -> list[Message]:
        """The caller must have dealt with all earlier messages. Waits at most until a heartbeat is due."""
        self._begin_receive()
        # Read first: if the heartbeat thread sends after this, the wait must not run on to the next one.
        timeout = self._milliseconds_until_heartbeat()
        if self._has_input():
            # A flood of messages must not starve the loop's other tasks.
            await asyncio.sleep(0)
        else:
            await self._wait_for_edge(timeout)
        return self._read_messages()

    async def _wait_for_edge(self, timeout_milliseconds: int) -> None:
        poll = asyncio.ensure_future(self._poller.poll(timeout_milliseconds))
        self._poll = poll
        try:
            # Unlike a plain await, this returns quietly when `send` cancels the poll.
            await asyncio.wait([poll])
        finally:
            self._poll = None
            poll.cancel()

    def _has_input(self) -> bool:
        with self._lock:
            return bool(self._socket.poll(0))
