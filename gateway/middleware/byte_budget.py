"""A number of bytes that API keys share fairly."""

import asyncio
import heapq
from collections import Counter
from itertools import count
from typing import NamedTuple


class _Waiter(NamedTuple):
    # The bytes that its tenant had been granted when it came, plus its own.
    rank: int
    arrival: int
    size: int
    granted: asyncio.Future[None]


class ByteBudget:
    """Tenants are served in rotation, and none holds more than its share.

    Within a tenant, a smaller size overtakes a larger, though not for ever.
    """

    def __init__(self, capacity: int, share: int) -> None:
        self._capacity = capacity
        self._share = share
        self._held: Counter[str] = Counter()
        self._granted_so_far: Counter[str] = Counter()
        # A heap for each tenant. The next in the rotation is first.
        self._waiters: dict[str, list[_Waiter]] = {}
        self._arrivals = count()

    async def acquire(self, tenant: str, size: int) -> None:
        """`size` is at most the share."""
        granted = asyncio.get_running_loop().create_future()
        waiter = _Waiter(self._granted_so_far[tenant] + size, next(self._arrivals), size, granted)
        heapq.heappush(self._waiters.setdefault(tenant, []), waiter)
        self._grant()
        try:
            await granted
        except asyncio.CancelledError:
            self.release(tenant, 0 if granted.cancelled() else size)
            raise

    def release(self, tenant: str, size: int) -> None:
        self._held[tenant] -= size
        self._grant()

    def _grant(self) -> None:
        while (tenant := self._next_tenant()) is not None:
            waiters = self._waiters.pop(tenant)
            waiter = heapq.heappop(waiters)
            if waiters:
                self._waiters[tenant] = waiters
            if not waiter.granted.cancelled():
                self._held[tenant] += waiter.size
                self._granted_so_far[tenant] += waiter.size
                waiter.granted.set_result(None)

    def _next_tenant(self) -> str | None:
        """The first that is within its share. It is waited for, or a large size might never fit."""
        for tenant, waiters in self._waiters.items():
            first = waiters[0]
            if first.granted.cancelled():
                return tenant
            if self._held[tenant] + first.size <= self._share:
                return tenant if self._held.total() + first.size <= self._capacity else None
        return None
