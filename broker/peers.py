"""The live stages, the requests assigned to each, and which should get the next one."""

import zlib
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from broker.request_state import RequestState
from tokenline.protocol.messages import StageStatus, WorkerStatus

REQUIRED_ROLES = ("tokenizer", "worker", "detokenizer")

# Requests in flight at one tokenizer. Kept low, so that few wait behind a huge prompt.
_TOKENIZER_SLOTS = 4
_PREFIX_STRIDE = 32
_MAX_PREFIX_HASHES = 16384
# How many tokens of saved prefill make up for sharing a worker with one more sequence.
_TOKENS_PER_SEQUENCE = 64


@dataclass(eq=False)
class Peer:
    identity: str
    status: StageStatus
    last_heartbeat_at: float
    # A dict, for its stable order.
    requests: dict[RequestState, None] = field(default_factory=dict)
    load_by_priority: Counter[int] = field(default_factory=Counter)
    # While a request runs here in isolation, no other is assigned.
    isolated_request: RequestState | None = None
    # Of the prompts sent to this worker, least recently used first.
    prefix_hashes: OrderedDict[int, None] = field(default_factory=OrderedDict)

    def assign(self, req_state: RequestState) -> None:
        self.requests[req_state] = None
        self.load_by_priority[req_state.summary.priority] += req_state.num_seqs

    def unassign(self, req_state: RequestState) -> None:
        del self.requests[req_state]
        self.load_by_priority -= {req_state.summary.priority: req_state.num_seqs}
        if self.isolated_request is req_state:
            self.isolated_request = None

    def status_with_requests(self) -> StageStatus:
        return replace(self.status, requests=len(self.requests)) if self.requests else self.status

    @property
    def load(self) -> int:
        return self.load_by_priority.total()

    def free_slots(self, priority: int) -> int:
        if self.status.worker is None:
            return max(0, _TOKENIZER_SLOTS - self.load)
        # Less urgent work does not count: the worker pre-empts it.
        load = sum(num_seqs for level, num_seqs in self.load_by_priority.items() if level <= priority)
        return max(0, self.status.worker.max_batch_size - load)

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
        """Those that are not running a request in isolation."""
        return [peer for peer in self.with_role(role) if peer.isolated_request is None]

    def missing_roles(self) -> tuple[str, ...]:
        present = {peer.status.role for peer in self.by_identity.values()}
        return tuple(role for role in REQUIRED_ROLES if role not in present)

    def worker_statuses(self) -> list[WorkerStatus]:
        return [peer.status.worker for peer in self.by_identity.values() if peer.status.worker]

    def fingerprint(self) -> str:
        """Needs a live worker."""
        status = self.with_role("worker")[0].status
        return f"{status.tokenizer_fingerprint}-{status.weights_fingerprint}"

    def refusal_reason(self, joining: StageStatus) -> str | None:
        """The reason to refuse a joining stage, or None."""
        if (joining.role == "worker") != (joining.worker is not None):
            return "its role and its status disagree."
        for peer in self.by_identity.values():
            fingerprints = {
                "tokenizer": (joining.tokenizer_fingerprint, peer.status.tokenizer_fingerprint),
                "weights": (joining.weights_fingerprint, peer.status.weights_fingerprint),
            }
            for part, (actual, expected) in fingerprints.items():
                if actual and expected and actual != expected:
                    return (
                        f"its {part} fingerprint is {actual}, and the {peer.status.role} on "
                        f"{peer.status.host} has {expected}. Give every stage the same model."
                    )
        return None

    def free_slots(self, role: str, priority: int) -> int:
        return sum(peer.free_slots(priority) for peer in self.available(role))

    def least_loaded(self, role: str) -> Peer | None:
        return min(self.available(role), key=lambda peer: peer.load, default=None)

    def select_worker(self, prompt: Sequence[int], priority: int, tenant: str = "") -> Peer | None:
        """Trades each worker's load against how much of the prompt it has probably cached."""
        workers = self.available("worker")
        if len(workers) <= 1:
            return workers[0] if workers else None
        prefix_hashes = _prefix_hashes(prompt, tenant)

        def cost(peer: Peer) -> tuple[bool, int]:
            is_full = peer.free_slots(priority) == 0
            hits = [prefix_hash for prefix_hash in prefix_hashes if prefix_hash in peer.prefix_hashes]
            return is_full, peer.load * _TOKENS_PER_SEQUENCE - len(hits) * _PREFIX_STRIDE

        selected = min(workers, key=cost)
        selected.remember_prefixes(prefix_hashes)
        return selected


def _prefix_hashes(prompt: Sequence[int], tenant: str) -> list[int]:
    """A hash of the prompt up to each multiple of the stride."""
    hashes = []
    prefix_hash = zlib.crc32(tenant.encode())
    for end in range(_PREFIX_STRIDE, len(prompt) + 1, _PREFIX_STRIDE):
        prefix_hash = hash((prefix_hash, *prompt[end - _PREFIX_STRIDE : end]))
        hashes.append(prefix_hash)
    return hashes
