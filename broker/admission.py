"""Decides which waiting request may go to the stages of one role next, so that their slots are shared fairly.

A request is admitted if it would get a slot under max-min fairness: first among tenants, and then among
its tenant's requests. So a stage can be sent more than it has slots for, and does the sharing itself.
"""

from collections import Counter
from typing import NamedTuple

from broker.request_queue import RequestQueue
from broker.request_state import RequestState, Route


class _QueueKey(NamedTuple):
    tenant: str
    is_background: bool
    # Requests of very different sizes queue apart, or a small one would wait behind a large one.
    size_class: int


class _TenantLoad:
    """One tenant's admitted requests."""

    def __init__(self) -> None:
        self.slots = 0
        self.foreground_slots = 0
        self._num_requests: Counter[tuple[int, int]] = Counter()

    def add(self, req_state: RequestState, slots: int, num_requests: int) -> None:
        self.slots += num_requests * slots
        if not req_state.is_background:
            self.foreground_slots += num_requests * slots
        priority_and_slots = req_state.summary.priority, slots
        self._num_requests[priority_and_slots] += num_requests
        if not self._num_requests[priority_and_slots]:
            del self._num_requests[priority_and_slots]

    def slots_kept_from(self, newcomer: RequestState) -> int:
        """Less urgent requests keep none, and larger ones only as many as the newcomer wants."""
        return sum(
            num_requests * min(slots, newcomer.slots)
            for (priority, slots), num_requests in self._num_requests.items()
            if priority <= newcomer.summary.priority
        )


class AdmissionQueue:
    def __init__(self) -> None:
        self._queues: dict[_QueueKey, RequestQueue] = {}
        self._queue_keys: dict[RequestState, _QueueKey] = {}
        self._admitted_slots: dict[RequestState, int] = {}
        self._loads: dict[str, _TenantLoad] = {}
        # Nothing could be admitted with this capacity, and no request has come or gone since.
        self._full_at_capacity: int | None = None

    def __len__(self) -> int:
        return len(self._queue_keys)

    def requests(self) -> list[RequestState]:
        """Those that are waiting."""
        return list(self._queue_keys)

    @property
    def is_idle(self) -> bool:
        return not (self._queue_keys or self._admitted_slots)

    def add(self, req_state: RequestState) -> None:
        key = _QueueKey(req_state.summary.tenant, req_state.is_background, req_state.slots.bit_length())
        self._queue_keys[req_state] = key
        self._queues.setdefault(key, RequestQueue()).add(req_state)
        self._full_at_capacity = None

    def discard(self, req_state: RequestState) -> None:
        """Whether it is waiting, admitted or neither."""
        if key := self._queue_keys.pop(req_state, None):
            self._queues[key].discard(req_state)
            if not self._queues[key]:
                del self._queues[key]
            self._full_at_capacity = None
        if slots := self._admitted_slots.pop(req_state, 0):
            load = self._loads[req_state.summary.tenant]
            load.add(req_state, slots, num_requests=-1)
            if not load.slots:
                del self._loads[req_state.summary.tenant]
            self._full_at_capacity = None

    def count_as_admitted(self, req_state: RequestState) -> None:
        """With the slots that it has now. It may be admitted already."""
        self.discard(req_state)
        self._admitted_slots[req_state] = req_state.slots
        self._loads.setdefault(req_state.summary.tenant, _TenantLoad()).add(req_state, req_state.slots, 1)

    def admit_next(self, capacity: int) -> RequestState | None:
        if capacity == self._full_at_capacity:
            return None
        for is_background in (False, True):
            heads = [
                queue.peek() for key, queue in self._queues.items() if key.is_background == is_background
            ]
            # Whoever has the least in its way is the first to fit.
            req_state = min(filter(None, heads), key=self._order, default=None)
            if req_state and self._slots_kept_from(req_state) < capacity:
                self.count_as_admitted(req_state)
                return req_state
        self._full_at_capacity = capacity
        return None

    def _order(self, req_state: RequestState) -> tuple[int, int, int]:
        return self._kept_by_own_tenant(req_state), req_state.summary.priority, req_state.summary.created

    def _kept_by_own_tenant(self, req_state: RequestState) -> int:
        load = self._loads.get(req_state.summary.tenant)
        return load.slots_kept_from(req_state) if load else 0

    def _slots_kept_from(self, newcomer: RequestState) -> int:
        total = self._kept_by_own_tenant(newcomer)
        # Another tenant keeps no more than the newcomer's would then have.
        share = total + 1
        for tenant, load in self._loads.items():
            if tenant == newcomer.summary.tenant:
                continue
            if newcomer.is_background:
                total += load.foreground_slots + min(load.slots - load.foreground_slots, share)
            else:
                total += min(load.foreground_slots, share)
        return total


class RouteQueues:
    """An AdmissionQueue for each route, so that one model's backlog is in no other's way."""

    def __init__(self) -> None:
        self.by_route: dict[Route, AdmissionQueue] = {}
        # As it was when it was added.
        self._routes: dict[RequestState, Route] = {}

    def __len__(self) -> int:
        return sum(map(len, self.by_route.values()))

    def requests(self) -> list[RequestState]:
        return [req_state for queue in self.by_route.values() for req_state in queue.requests()]

    def add(self, req_state: RequestState) -> None:
        self._queue_for(req_state).add(req_state)

    def count_as_admitted(self, req_state: RequestState) -> None:
        self._queue_for(req_state).count_as_admitted(req_state)

    def discard(self, req_state: RequestState) -> None:
        if route := self._routes.pop(req_state, None):
            self.by_route[route].discard(req_state)
            if self.by_route[route].is_idle:
                del self.by_route[route]

    def _queue_for(self, req_state: RequestState) -> AdmissionQueue:
        route = req_state.route
        if self._routes.get(req_state) != route:
            self.discard(req_state)
            self._routes[req_state] = route
        if route not in self.by_route:
            self.by_route[route] = AdmissionQueue()
        return self.by_route[route]
