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
_MIN_BYTES_PER_SECOND = 256 << 10
# Time is counted in ticks, so that a stall of the gateway's own is not held against a client.
_TICK_SECONDS = 0.1


class _Pool:
    """The largest upload goes on even when the pool is full, or all could be stuck half way."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._sizes: dict[Upload, int] = {}
        self._total = 0
        self._largest: Upload | None = None
        self._room_freed = asyncio.Event()
        self.num_waiting = 0

    def has_room_for(self, upload: "Upload") -> bool:
        return self._total < self._capacity or upload is self._largest

    async def wait_for_change(self) -> None:
        self.num_waiting += 1
        try:
            await self._room_freed.wait()
        finally:
            self.num_waiting -= 1

    def add(self, upload: "Upload", size: int) -> None:
        self._sizes[upload] = self._sizes.get(upload, 0) + size
        self._total += size
        if self._largest is None or upload.rank > self._largest.rank:
            self._largest = upload

    def remove(self, upload: "Upload") -> None:
        self._total -= self._sizes.pop(upload, 0)
        if upload is self._largest:
            self._largest = max(self._sizes, key=lambda other: other.rank, default=None)
        self._room_freed.set()
        self._room_freed.clear()


class Uploads:
    def __init__(self) -> None:
        self._all = _Pool(_BYTES_IN_ALL)
        self._by_tenant: defaultdict[str, _Pool] = defaultdict(lambda: _Pool(_BYTES_PER_TENANT))

    def begin(self, tenant: str) -> "Upload":
        return Upload((self._by_tenant[tenant], self._all))


class Upload:
    def __init__(self, pools: tuple[_Pool, ...]) -> None:
        self._pools = pools
        self._size = 0
        self._grace_seconds = _GRACE_SECONDS
        # Set while it is the client that is waited for.
        self._deadline: asyncio.Timeout | None = None
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(_TICK_SECONDS, self._tick)

    @property
    def rank(self) -> tuple[int, int]:
        """Has no ties, so the largest of all is also its tenant's largest, and may go on in both pools."""
        return self._size, id(self)

    async def receive(self, receive: Receive) -> Message:
        """The next part of the body, once there is room for it."""
        while full_pool := next((pool for pool in self._pools if not pool.has_room_for(self)), None):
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

    def _tick(self) -> None:
        self._timer = self._loop.call_later(_TICK_SECONDS, self._tick)
        if self._deadline is None or not self._size:
            return
        self._grace_seconds = max(0, self._grace_seconds - _TICK_SECONDS)
        if not self._grace_seconds and any(pool.num_waiting for pool in self._pools):
            self._deadline.reschedule(self._loop.time())
            self._deadline = None
