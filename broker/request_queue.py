"""The order in which waiting requests are dispatched."""

import heapq
from itertools import count
from typing import NamedTuple

from broker.request_state import RequestState

# Entries of discarded requests that the heap may carry, beyond one for each queued request.
_MAX_EXTRA_STALE_ENTRIES = 64


class _HeapEntry(NamedTuple):
    priority: int
    created: int
    # Unique, so it breaks ties, and tells a request's current entry from its earlier ones.
    serial: int
    req_state: RequestState


class RequestQueue:
    """By priority, then age, so that a recovered request goes ahead of newer ones."""

    def __init__(self) -> None:
        self._serials: dict[RequestState, int] = {}
        self._heap: list[_HeapEntry] = []
        self._counter = count()

    def __len__(self) -> int:
        return len(self._serials)

    def requests(self) -> list[RequestState]:
        return list(self._serials)

    def add(self, req_state: RequestState) -> None:
        serial = next(self._counter)
        self._serials[req_state] = serial
        summary = req_state.summary
        heapq.heappush(self._heap, _HeapEntry(summary.priority, summary.created, serial, req_state))

    def discard(self, req_state: RequestState) -> None:
        self._serials.pop(req_state, None)
        if len(self._heap) > 2 * len(self._serials) + _MAX_EXTRA_STALE_ENTRIES:
            self._heap = sorted(filter(self._is_current, self._heap))

    def peek(self) -> RequestState | None:
        while self._heap and not self._is_current(self._heap[0]):
            heapq.heappop(self._heap)
        return self._heap[0].req_state if self._heap else None

    def _is_current(self, entry: _HeapEntry) -> bool:
        return self._serials.get(entry.req_state) == entry.serial
