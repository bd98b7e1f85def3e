"""The fingerprint that a request is accepted with, and the numerics that it must therefore run on."""

from collections import Counter
from typing import NamedTuple

from broker.peers import Peers, hash_prefixes
from tokenline.protocol.models import Adapter
from tokenline.protocol.request import Job, SamplingParams
from tokenline.runtime.fingerprints import fingerprint_of, release_fingerprint


class Promise(NamedTuple):
    """Empty when the workers cannot promise their bits, or it is not known which will run the request."""

    fingerprint: str | None = None
    numerics: str = ""


class Promises:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._release = release_fingerprint()
        # Of the unfinished requests, by id.
        self._numerics: dict[str, str] = {}
        self._num_requests: Counter[str] = Counter()

    def make(self, request_id: str, job: Job, template_fingerprint: str) -> Promise:
        """Needs a live worker."""
        numerics = self._choose_numerics(job)
        fingerprint = self.fingerprint(numerics, template_fingerprint, job.adapter)
        if fingerprint is None:
            return Promise()
        self.track(request_id, numerics)
        return Promise(fingerprint, numerics)

    def fingerprint(self, numerics: str, template_fingerprint: str, adapter: Adapter | None) -> str | None:
        workers = [worker for worker in self._peers.worker_statuses() if worker.exact_numerics == numerics]
        releases = {worker.release_fingerprint for worker in workers}
        if len(releases) != 1 or not all(worker.deterministic for worker in workers):
            return None
        parts = [self._peers.fingerprint(), template_fingerprint, numerics, *releases, self._release]
        return f"fp_{fingerprint_of([*parts, adapter.id] if adapter else parts)}"

    def track(self, request_id: str, numerics: str) -> None:
        """Counts a request as load on these numerics, in place of any others."""
        self.forget(request_id)
        self._numerics[request_id] = numerics
        self._num_requests[numerics] += 1

    def forget(self, request_id: str) -> None:
        if request_id in self._numerics:
            self._num_requests[self._numerics.pop(request_id)] -= 1

    def _choose_numerics(self, job: Job) -> str:
        """By load and cached prefix, as a worker is chosen. Empty leaves it to whichever is free first."""
        workers = self._peers.with_role("worker")
        if len({worker.numerics for worker in workers}) == 1:
            return workers[0].numerics
        workers = self._peers.available("worker") or workers
        capacities: Counter[str] = Counter()
        for worker in workers:
            capacities[worker.numerics] += worker.capacity
        fullness = {name: self._num_requests[name] / capacity for name, capacity in capacities.items()}
        with_room = [worker for worker in workers if fullness[worker.numerics] < 1]
        # A queue that was divided up in advance would leave the fast workers waiting for the slow.
        if not with_room and not _is_for_evaluation(job.sampling):
            return ""
        mean_capacity = capacities.total() / len(workers)
        prefix_hashes = hash_prefixes(job.prompts[0], job.cache_salt)
        return min(
            with_room or workers,
            key=lambda worker: worker.routing_cost(fullness[worker.numerics] * mean_capacity, prefix_hashes),
        ).numerics


def _is_for_evaluation(sampling: SamplingParams) -> bool:
    has_logprobs = sampling.top_logprobs is not None or sampling.prompt_logprobs is not None
    return has_logprobs or sampling.return_token_ids
