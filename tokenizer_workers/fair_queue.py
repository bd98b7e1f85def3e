"""Decides which task runs next, when only a few may run at once."""

from collections import Counter, deque
from typing import Generic, TypeVar

Item = TypeVar("Item")


class FairQueue(Generic[Item]):
    """Tenants take turns, and each tenant's items start in order."""

    def __init__(self, max_running: int, max_running_per_tenant: int) -> None:
        self._max_running = max_running
        self._max_running_per_tenant = max_running_per_tenant
        # The tenant whose turn is next comes first.
        self._waiting: dict[str, deque[Item]] = {}
        self._num_running: Counter[str] = Counter()

    def add(self, tenant: str, item: Item) -> None:
        self._waiting.setdefault(tenant, deque()).append(item)

    def discard(self, tenant: str, item: Item) -> None:
        items = self._waiting.get(tenant)
        if items and item in items:
            items.remove(item)
            if not items:
                del self._waiting[tenant]

    def start_next(self) -> Item | None:
        """The item counts as running until `finish`."""
        if self._num_running.total() >= self._max_running:
            return None
        for tenant, items in self._waiting.items():
            if self._num_running[tenant] < self._max_running_per_tenant:
                item = items.popleft()
                if not items:
                    del self._waiting[tenant]
                self._num_running[tenant] += 1
                return item
        return None

    def finish(self, tenant: str) -> None:
        self._num_running -= {tenant: 1}
        # To the back only now, so that it is also behind the tenants that came while it ran.
        if tenant in self._waiting:
            self._waiting[tenant] = self._waiting.pop(tenant)
