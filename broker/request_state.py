"""The broker's view of one unfinished request, and the queues that such requests wait in."""

import heapq
from dataclasses import dataclass, field
from itertools import count

from tokenline.store.operations import Summary


@dataclass(eq=False)
class RequestState:
    """Holds no prompt or tokens, so a long queue costs little memory."""

    summary: Summary
    # The broker's epoch when this last changed. Reports from before then say nothing about it.
    epoch: int
    queued_at: float = 0.0
    attempt: str | None = None
    # Identities of the stages that hold the attempt, by role.
    holders: dict[str, str] = field(default_factory=dict)
    # Sequences that it runs on its worker.
    weight: int = 1
    # The store operation whose result it is waiting for.
    awaited: object | None = None

    @property
    def id(self) -> str:
        return self.summary.id


class RequestQueue:
    """By priority, then age, so that a recovered request goes ahead of newer ones."""

    def __init__(self) -> None:
        self._serials: dict[RequestState, int] = {}
        self._heap: list[tuple[int, int, int, RequestState]] = []
        self._counter = count()

    def __len__(self) -> int:
        return len(self._serials)

    def tickets(self) -> list[RequestState]:
        return list(self._serials)

    def add(self, ticket: RequestState) -> None:
        serial = self._serials[ticket] = next(self._counter)
        heapq.heappush(self._heap, (ticket.summary.priority, ticket.summary.created, serial, ticket))

    def discard(self, ticket: RequestState) -> None:
        self._serials.pop(ticket, None)
        if len(self._heap) > 2 * len(self._serials) + 64:
            self._heap = sorted(item for item in self._heap if self._serials.get(item[3]) == item[2])

    def first(self) -> RequestState | None:
        while self._heap:
            *_, serial, ticket = self._heap[0]
            if self._serials.get(ticket) == serial:
                return ticket
            heapq.heappop(self._heap)
        return None
