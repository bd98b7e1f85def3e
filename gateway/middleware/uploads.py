"""Bounds the memory of large bodies that are still arriving, or waiting to be parsed.

Only bytes that have come are counted, so a client cannot take room by announcing a body.
"""

import asyncio
from collections import defaultdict

from starlette.types import Message, Receive

from tokenline.errors import Overloaded

_BYTES_IN_ALL = 48 << 20
_BYTES_PER_TENANT = 16 << 20
# While others wait for room, an upload may fall this far behind this rate. Otherwise any rate will do.
_GRACE_SECONDS = 2.0
_MIN_BYTES_PER_SECOND = 512 << 10
# Time is counted in ticks, so that a stall of the gateway's own is not held against a client.
_TICK_SECONDS = 0.1


class _Pool:
    """When it is full, its largest upload becomes the leader and goes on, or all could be stuck half way."""

    def __init__(self, capacity: int, changed: asyncio.Event) -> None:
        self._capacity = capacity
        self._changed = changed
        self._sizes: dict[Upload, int] = {}
        self._total = 0
        # It stays so until it ends. Uploads of one size would otherwise each be the largest in turn.
        self.leader: Upload | None = None
        self.num_waiting = 0

    def has_room_for(self, upload: "Upload") -> bool:
        return self._total < self._capacity or upload is self.leader

    async def wait_for_change(self) -> None:
        self.num_waiting += 1
        try:
            await self._changed.wait()
        finally:
            self.num_waiting -= 1

    def add(self, upload: "Upload", size: int) -> None:
        self._sizes[upload] = self._sizes.get(upload, 0) + size
        self._total += size
        self._choose_leader_if_needed()

    def remove(self, upload: "Upload") -> None:
        self._total -= self._sizes.pop(upload, 0)
        if upload is self.leader:
            self.leader = None
        self._choose_leader_if_needed()
        self._wake_waiters()

    def _choose_leader_if_needed(self) -> None:
        if self.leader is None and self._total >= self._capacity:
            self.leader = max(self._sizes, key=self._sizes.__getitem__)
            self._wake_waiters()

    def _wake_waiters(self) -> None:
        self._changed.set()
        self._changed.clear()


class Uploads:
    def __init__(self) -> None:
        changed = asyncio.Event()
        self._all = _Pool(_BYTES_IN_ALL, changed)
        self._by_tenant: defaultdict[str, _Pool] = defaultdict(lambda: _Pool(_BYTES_PER_TENANT, changed))

    def begin(self, tenant: str) -> "Upload":
        return Upload(self._by_tenant[tenant], self._all)


class Upload:
    def __init__(self, tenant_pool: _Pool, shared_pool: _Pool) -> None:
        self._shared_pool = shared_pool
        self._pools = (tenant_pool, shared_pool)
        self._size = 0
        self._grace_seconds = _GRACE_SECONDS
        # Set while it is the client that is waited for.
        self._deadline: asyncio.Timeout | None = None
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(_TICK_SECONDS, self._tick)

    async def receive(self, receive: Receive) -> Message:
        """The next part of the body, once there is room for it."""
        while full_pool := self._full_pool():
            await full_pool.wait_for_change()
        try:
            async with asyncio.timeout(None) as self._deadline:
                message = await receive()
        except TimeoutError:
            raise Overloaded(
                f"The body came slower than {_MIN_BYTES_PER_SECOND} bytes a second, "
                "while other large bodies were waiting for room."
            ) from None
        finally:
            self._deadline = None
        size = len(message.get("body", b""))
        self._grace_seconds = min(_GRACE_SECONDS, self._grace_seconds + size / _MIN_BYTES_PER_SECOND)
        self._size += size
        for pool in self._pools:
            pool.add(self, size)
        return message

    def end(self) -> None:
        self._timer.cancel()
        for pool in self._pools:
            pool.remove(self)

    def _full_pool(self) -> _Pool | None:
        # Its tenant's leader may be waiting for it.
        if self is self._shared_pool.leader:
            return None
        return next((pool for pool in self._pools if not pool.has_room_for(self)), None)

    def _tick(self) -> None:
        self._timer = self._loop.call_later(_TICK_SECONDS, self._tick)
        if self._deadline is None or not self._size:
            return
        self._grace_seconds = max(0, self._grace_seconds - _TICK_SECONDS)
        if not self._grace_seconds and any(pool.num_waiting for pool in self._pools):
            self._deadline.reschedule(self._loop.time())
            self._deadline = None
