"""The live stages, the requests assigned to each, and which should get the next one."""

import zlib
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from broker.request_state import RequestState
from tokenline.protocol.messages import StageStatus, WorkerStatus

REQUIRED_ROLES = ("tokenizer", "worker", "detokenizer")

# A small request takes one slot at a tokenizer, and a large one up to all of them.
_TOKENIZER_SLOTS = 8
_BYTES_PER_TOKENIZER_SLOT = 64 * 1024
_MAX_SET_ASIDE = 256
# A worker holds their prompts. With the default settings, this many are a full queue.
_MAX_BATCHES_SET_ASIDE = 16
# A worker's slots stand for this many tokens between them. It is well above its cache, since requests
# share prefixes, and the worker itself admits by blocks.
_CACHES_OF_TOKENS = 4
_MIN_WORKER_TOKENS = 1 << 22
_PREFIX_STRIDE = 32
_MAX_PREFIX_HASHES = 16384
_MAX_HASHED_TOKENS = 128 * 1024
# How many tokens of saved prefill make up for sharing a worker with one more sequence.
_TOKENS_PER_SEQUENCE = 64


@dataclass(eq=False)
class Peer:
    identity: str
    status: StageStatus
    # The broker's heartbeats since its own last. Not a time, so a broker that was paused blames nobody.
    missed_heartbeats: int = 0
    # That a worker serves. Empty while it is on trial, or no longer wanted.
    version: str = ""
    # A dict, for its stable order.
    requests: dict[RequestState, None] = field(default_factory=dict)
    load_by_priority: Counter[int] = field(default_factory=Counter)
    # Of a worker's requests, those that take no slots for now.
    set_aside: set[RequestState] = field(default_factory=set)
    # While a request runs here in isolation, no other is assigned.
    isolated_request: RequestState | None = None
    # Of the prompts sent to this worker, least recently used first.
    prefix_hashes: OrderedDict[int, None] = field(default_factory=OrderedDict)

    def assign(self, req_state: RequestState) -> None:
        self.requests[req_state] = None
        self.load_by_priority[req_state.summary.priority] += req_state.slots

    def unassign(self, req_state: RequestState) -> None:
        del self.requests[req_state]
        self.set_aside.discard(req_state)
        self.load_by_priority -= {req_state.summary.priority: req_state.slots}
        if self.isolated_request is req_state:
            self.isolated_request = None

    def release_slots(self, req_state: RequestState, num_slots: int) -> None:
        self.load_by_priority -= {req_state.summary.priority: num_slots}

    def choose_set_aside(self, waiting: Iterable[RequestState]) -> None:
        self.set_aside, slots_left = set(), _MAX_BATCHES_SET_ASIDE * self.capacity
        for req_state in waiting:
            if req_state in self.requests and (slots_left := slots_left - req_state.slots) >= 0:
                self.set_aside.add(req_state)

    def has_set_aside(self, held: RequestState) -> bool:
        """A tokenizer holds only what it works on off its loop. A small request there then frees its slot."""
        return self.status.role == "tokenizer" and held.slots == 1 and len(self.requests) <= _MAX_SET_ASIDE

    def status_for_gateways(self) -> StageStatus:
        return replace(self.status, requests=len(self.requests) or self.status.requests, version=self.version)

    @property
    def numerics(self) -> str:
        return self.status.worker.exact_numerics if self.status.worker else ""

    @property
    def kv_cache_id(self) -> str:
        return self.status.worker.kv_cache_id if self.status.worker else ""

    @property
    def launch_id(self) -> str:
        return self.status.worker.launch_id if self.status.worker else ""

    @property
    def load(self) -> int:
        return self.load_by_priority.total()

    @property
    def capacity(self) -> int:
        return self.status.worker.max_batch_size if self.status.worker else _TOKENIZER_SLOTS

    def is_full(self, priority: int) -> bool:
        # Less urgent work does not count: the worker pre-empts it.
        load = sum(slots for level, slots in self.load_by_priority.items() if level <= priority)
        return load >= self.capacity

    def routing_cost(self, load: float, prefix_hashes: list[int]) -> float:
        """In tokens: of sharing this worker with that many sequences, less the prefill that it may save."""
        num_hits = sum(prefix_hash in self.prefix_hashes for prefix_hash in prefix_hashes)
        return load * _TOKENS_PER_SEQUENCE - num_hits * _PREFIX_STRIDE

    def remember_prefixes(self, prefix_hashes: list[int]) -> None:
        # Longest first, so that a prompt's end is evicted before its start.
        for prefix_hash in reversed(prefix_hashes):
            self.prefix_hashes[prefix_hash] = None
            self.prefix_hashes.move_to_end(prefix_hash)
        while len(self.prefix_hashes) > _MAX_PREFIX_HASHES:
            self.prefix_hashes.popitem(last=False)


class Peers:
    def __init__(self) -> None:
        self.by_identity: dict[str, Peer] = {}

    def with_role(self, role: str) -> list[Peer]:
        return [peer for peer in self.by_identity.values() if peer.status.role == role]

    def available(self, role: str) -> list[Peer]:
        """Those that can write to Redis, and are not running a request in isolation."""
        peers = self.with_role(role)
        return [peer for peer in peers if peer.isolated_request is None and not peer.status.store_error]

    def detokenizers_store_error(self) -> str:
        """Empty unless no detokenizer can write to Redis."""
        errors = [peer.status.store_error for peer in self.with_role("detokenizer")]
        return errors[0] if errors and all(errors) else ""

    def missing_roles(self) -> tuple[str, ...]:
        present = {peer.status.role for peer in self.by_identity.values()}
        return tuple(role for role in REQUIRED_ROLES if role not in present)

    def worker_statuses(self) -> list[WorkerStatus]:
        return [peer.status.worker for peer in self.by_identity.values() if peer.status.worker]

    def fingerprint(self) -> str:
        """Needs a live worker, and that all have one version."""
        return self.with_role("worker")[0].status.fingerprint

    def capacity(self, role: str) -> int:
        return sum(peer.capacity for peer in self.available(role))

    def tokenizer_slots(self, request_bytes: int) -> int:
        return min(_TOKENIZER_SLOTS, 1 + request_bytes // _BYTES_PER_TOKENIZER_SLOT)

    def worker_slots(self, num_seqs: int, num_tokens: int) -> int:
        """One for each sequence, or more if they are long, up to all the slots of one worker."""
        worker = max(self.worker_statuses(), key=lambda worker: worker.max_batch_size, default=None)
        if worker is None:
            return num_seqs
        worker_tokens = max(_MIN_WORKER_TOKENS, _CACHES_OF_TOKENS * worker.kv_tokens)
        slots_for_tokens = num_tokens * worker.max_batch_size // worker_tokens
        return min(worker.max_batch_size, max(1, num_seqs, slots_for_tokens))

    def select_worker(
        self,
        prompt: Sequence[int],
        priority: int,
        tenant: str = "",
        is_preferred: Callable[[Peer], bool] = lambda peer: True,
        kv_cache_id: str = "",
    ) -> Peer | None:
        """The one with this cache. Failing that, load is traded against how much of the prompt is cached."""
        workers = self.available("worker")
        if len(workers) <= 1:
            return workers[0] if workers else None
        prefix_hashes = hash_prefixes(prompt, tenant)
        selected = min(
            list(filter(is_preferred, workers)) or workers,
            key=lambda peer: (
                peer.is_full(priority),
                not (kv_cache_id and peer.kv_cache_id == kv_cache_id),
                peer.routing_cost(peer.load, prefix_hashes),
            ),
        )
        selected.remember_prefixes(prefix_hashes)
        return selected


def least_loaded(peers: list[Peer]) -> Peer:
    return min(peers, key=lambda peer: peer.load)


def hash_prefixes(prompt: Sequence[int], tenant: str) -> list[int]:
    """A hash of the prompt up to each multiple of the stride."""
    hashes = []
    prefix_hash = zlib.crc32(tenant.encode())
    for end in range(_PREFIX_STRIDE, min(len(prompt), _MAX_HASHED_TOKENS) + 1, _PREFIX_STRIDE):
        prefix_hash = hash((prefix_hash, *prompt[end - _PREFIX_STRIDE : end]))
        hashes.append(prefix_hash)
    return hashes
