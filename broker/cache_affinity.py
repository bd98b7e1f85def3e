"""Sends a recovered request back to the KV cache that has its blocks, if that is worth waiting for."""

from collections import OrderedDict, defaultdict
from typing import NamedTuple

from broker.peers import Peer, Peers
from broker.request_queue import RequestQueue
from broker.request_state import RequestState
from tokenline.protocol.messages import HEARTBEAT_SECONDS
from tokenline.runtime.settings import Settings

# No successor comes sooner, so less prefill than this is not worth waiting for.
_MIN_WAIT_SECONDS = 1.0
# Once a new broker has heard from one worker, the others follow within this.
_REJOIN_SECONDS = 2 * HEARTBEAT_SECONDS
_MAX_ORPHANS = 64
_MAX_LOCATED_ATTEMPTS = 1 << 14
# In place of a cache's id, for a request that a former broker sent to a worker that has yet to rejoin.
_UNKNOWN = "?"


class _Orphan(NamedTuple):
    """The cache of a dead worker."""

    version: str
    awaited_until: float
    prefix_hashes: OrderedDict[int, None]


class CacheAffinity:
    """Holds the requests that wait for a dead worker's successor, while other workers could take them."""

    def __init__(self, peers: Peers, settings: Settings) -> None:
        self._peers = peers
        self._max_wait_seconds = min(settings.stall_timeout, settings.unavailable_timeout) / 2
        self._orphans: OrderedDict[str, _Orphan] = OrderedDict()
        self._cache_by_attempt: OrderedDict[str, str] = OrderedDict()
        self._queues: defaultdict[str, RequestQueue] = defaultdict(RequestQueue)
        self._rejoined_at: float | None = None
        self._has_new_worker = False
        # The version of the last worker to join with a new cache, and when it did.
        self._newcomer: tuple[str, float] | None = None

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    def requests(self) -> list[RequestState]:
        return [req_state for queue in self._queues.values() for req_state in queue.requests()]

    def on_joined(self, peer: Peer, now: float) -> None:
        if not peer.status.worker:
            return
        self._has_new_worker = True
        if self._rejoined_at is None:
            self._rejoined_at = now + _REJOIN_SECONDS
        if not self._hand_over_orphan(peer):
            self._newcomer = peer.status.fingerprint, now
            self._give_up_an_orphan_for_newcomer(now)

    def on_crashed(self, peer: Peer, now: float) -> None:
        """Waits as long as prefilling again would take, so the wrong choice at most doubles the stall."""
        worker = peer.status.worker
        if not (worker and worker.kv_cache_outlives_worker):
            return
        prefill_seconds = worker.kv_tokens_used / max(1, worker.estimated_prefill_rate)
        wait = min(prefill_seconds, self._max_wait_seconds) if prefill_seconds >= _MIN_WAIT_SECONDS else 0
        self._orphans[worker.kv_cache_id] = _Orphan(peer.status.fingerprint, now + wait, peer.prefix_hashes)
        if len(self._orphans) > _MAX_ORPHANS:
            self._orphans.popitem(last=False)
        # A spare can join before the death is noticed.
        for other in self._peers.with_role("worker"):
            self._hand_over_orphan(other)
        self._give_up_an_orphan_for_newcomer(now)

    def locate(self, attempt: str, peer: Peer) -> None:
        """The peer holds an attempt that this broker did not send it, or has forgotten."""
        if peer.status.worker:
            self._cache_by_attempt[attempt] = peer.status.worker.kv_cache_id
            if len(self._cache_by_attempt) > _MAX_LOCATED_ATTEMPTS:
                self._cache_by_attempt.popitem(last=False)

    def cache_of(self, req_state: RequestState) -> str:
        """The id of the cache that it last ran in. Empty if there is none."""
        if req_state.kv_cache_id or not req_state.inherited_attempt:
            return req_state.kv_cache_id
        return self._cache_by_attempt.get(req_state.inherited_attempt, _UNKNOWN)

    def must_wait(self, req_state: RequestState, now: float) -> bool:
        return self._is_awaited(self.cache_of(req_state), now)

    def add(self, req_state: RequestState) -> None:
        self._queues[self.cache_of(req_state)].add(req_state)

    def discard(self, req_state: RequestState) -> None:
        for queue in self._queues.values():
            queue.discard(req_state)

    def take_released(self, now: float) -> list[RequestState]:
        """Some may have to wait again."""
        released = [
            cache_id
            for cache_id in self._queues
            if not self._is_awaited(cache_id, now) or (cache_id == _UNKNOWN and self._has_new_worker)
        ]
        self._has_new_worker = False
        return [req_state for cache_id in released for req_state in self._queues.pop(cache_id).requests()]

    def _hand_over_orphan(self, worker: Peer) -> bool:
        if orphan := self._orphans.pop(worker.kv_cache_id, None):
            worker.prefix_hashes = orphan.prefix_hashes | worker.prefix_hashes
            self._newcomer = None
        return orphan is not None

    def _give_up_an_orphan_for_newcomer(self, now: float) -> None:
        """A successor adopts a cache if it can, so one that comes with a new cache has found none."""
        version, joined_at = self._newcomer or ("", now)
        for cache_id, orphan in self._orphans.items():
            if orphan.version == version and now < min(orphan.awaited_until, joined_at + _REJOIN_SECONDS):
                self._orphans[cache_id], self._newcomer = orphan._replace(awaited_until=now), None
                return

    def _is_awaited(self, cache_id: str, now: float) -> bool:
        if cache_id == _UNKNOWN:
            return self._rejoined_at is None or now < self._rejoined_at
        orphan = self._orphans.get(cache_id)
        return orphan is not None and now < orphan.awaited_until
