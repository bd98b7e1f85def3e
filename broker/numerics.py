"""Keeps a request on the arithmetic that it began on, for as long as a worker with that may come back."""

from collections import defaultdict

from broker.peers import Peers
from broker.request_queue import RequestQueue
from broker.request_state import RequestState
from tokenline.runtime.settings import Settings


class NumericsAffinity:
    """Holds the requests that only workers of other numerics could take now."""

    def __init__(self, peers: Peers, settings: Settings) -> None:
        self._peers = peers
        self._restart_seconds = min(3 * settings.stall_timeout, settings.unavailable_timeout)
        self._rejoin_seconds = min(settings.stall_timeout / 4, settings.unavailable_timeout)
        self._queues: defaultdict[str, RequestQueue] = defaultdict(RequestQueue)
        self._live: set[str] = set()
        # For numerics whose last worker has gone: until when it may only be restarting.
        self._expected_until: dict[str, float] = {}
        # A new broker hears from the live workers in any order, so at first it expects every numerics.
        self._all_expected_until: float | None = None

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    def requests(self) -> list[RequestState]:
        return [req_state for queue in self._queues.values() for req_state in queue.requests()]

    def on_workers_changed(self, now: float) -> None:
        live = {worker.numerics for worker in self._peers.with_role("worker")}
        if live and self._all_expected_until is None:
            self._all_expected_until = now + self._rejoin_seconds
        self._expected_until = {name: until for name, until in self._expected_until.items() if now < until}
        if live - self._live - self._expected_until.keys():
            # A kind of worker that is new to the cluster has come in place of those that are gone.
            self._expected_until = dict.fromkeys(self._expected_until, now)
        self._expected_until |= dict.fromkeys(self._live - live, now + self._restart_seconds)
        self._live = live

    def must_wait(self, numerics: str, now: float) -> bool:
        """`numerics` is empty for a request that is bound to none."""
        if not numerics:
            return False
        available = {peer.numerics for peer in self._peers.available("worker")}
        if not available or numerics in available:
            return False
        expected_until = max(self._expected_until.get(numerics, 0), self._all_expected_until or 0)
        return numerics in self._live or now < expected_until

    def add(self, req_state: RequestState) -> None:
        self._queues[req_state.summary.numerics].add(req_state)

    def discard(self, req_state: RequestState) -> None:
        for queue in self._queues.values():
            queue.discard(req_state)

    def take_released(self, now: float) -> list[RequestState]:
        released = [numerics for numerics in self._queues if not self.must_wait(numerics, now)]
        return [req_state for numerics in released for req_state in self._queues.pop(numerics).requests()]
