"""The fingerprint that a request is accepted with, and the numerics that it must therefore run on."""

from collections import Counter
from typing import NamedTuple

from broker.peers import Peers
from tokenline.runtime.fingerprints import fingerprint_of, release_fingerprint


class Promise(NamedTuple):
    """Empty when the workers cannot promise their bits."""

    fingerprint: str | None = None
    numerics: str = ""


class Promises:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._release = release_fingerprint()
        # Of the unfinished requests, by id.
        self._numerics: dict[str, str] = {}
        self._num_requests: Counter[str] = Counter()

    def make(self, request_id: str, template_fingerprint: str) -> Promise:
        """Needs a live worker. In a mixed fleet, each kind of worker gets requests by its capacity."""
        workers = self._peers.worker_statuses()
        capacities: Counter[str] = Counter()
        for worker in workers:
            capacities[worker.numerics] += worker.max_batch_size
        numerics = min(capacities, key=lambda name: self._num_requests[name] / capacities[name])
        self.track(request_id, numerics)
        candidates = [worker for worker in workers if worker.numerics == numerics]
        platforms = sorted({worker.platform_fingerprint for worker in candidates})
        if len(platforms) > 1 or not all(worker.deterministic for worker in candidates):
            return Promise()
        parts = [self._peers.fingerprint(), template_fingerprint, numerics, platforms, self._release]
        return Promise(f"fp_{fingerprint_of(parts)}", numerics)

    def track(self, request_id: str, numerics: str) -> None:
        """Counts a request as load on these numerics, in place of any others."""
        self.forget(request_id)
        self._numerics[request_id] = numerics
        self._num_requests[numerics] += 1

    def forget(self, request_id: str) -> None:
        if request_id in self._numerics:
            self._num_requests[self._numerics.pop(request_id)] -= 1
