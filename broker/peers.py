"""The live stages, what each one holds, and which should take the next request."""

import zlib
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from broker.request_state import RequestState
from tokenline.protocol.messages import StageStatus, WorkerStatus

NEEDED_ROLES = ("tokenizer", "worker", "detokenizer")

# Few, so that one huge prompt holds up little behind it.
_TOKENIZER_SLOTS = 4
_PREFIX_STRIDE = 32
_PREFIXES_REMEMBERED = 16384
# How many tokens of saved prefill make up for sharing a worker with one more sequence.
_TOKENS_PER_SEQUENCE = 64


@dataclass(eq=False)
class Peer:
    identity: str
    status: StageStatus
    heard_at: float
    # A dict, for its stable order.
    tickets: dict[RequestState, None] = field(default_factory=dict)
    load_by_priority: Counter[int] = field(default_factory=Counter)
    # The one request that it may hold, while that request is under suspicion.
    reserved_for: RequestState | None = None
    prefixes: OrderedDict[int, None] = field(default_factory=OrderedDict)

    def take(self, ticket: RequestState) -> None:
        self.tickets[ticket] = None
        self.load_by_priority[ticket.summary.priority] += ticket.weight

    def give_up(self, ticket: RequestState) -> None:
        del self.tickets[ticket]
        self.load_by_priority -= {ticket.summary.priority: ticket.weight}
        if self.reserved_for is ticket:
            self.reserved_for = None

    def report(self) -> StageStatus:
        return replace(self.status, requests=len(self.tickets)) if self.tickets else self.status

    @property
    def load(self) -> int:
        return self.load_by_priority.total()

    def room(self, priority: int) -> int:
        if self.status.worker is None:
            return max(0, _TOKENIZER_SLOTS - self.load)
        # Less urgent work does not count: the worker pre-empts it.
        load = sum(weight for level, weight in self.load_by_priority.items() if level <= priority)
        return max(0, self.status.worker.max_batch_size - load)


class Peers:
    def __init__(self) -> None:
        self.by_identity: dict[str, Peer] = {}

    def of(self, role: str) -> list[Peer]:
        return [peer for peer in self.by_identity.values() if peer.status.role == role]

    def unreserved(self, role: str) -> list[Peer]:
        return [peer for peer in self.of(role) if peer.reserved_for is None]

    def missing(self) -> tuple[str, ...]:
        present = {peer.status.role for peer in self.by_identity.values()}
        return tuple(role for role in NEEDED_ROLES if role not in present)

    def workers(self) -> list[WorkerStatus]:
        return [peer.status.worker for peer in self.by_identity.values() if peer.status.worker]

    def fingerprint(self) -> str:
        """Needs a live worker."""
        status = self.of("worker")[0].status
        return f"{status.tokenizer_fingerprint}-{status.weights_fingerprint}"

    def objection_to(self, newcomer: StageStatus) -> str | None:
        if (newcomer.role == "worker") != (newcomer.worker is not None):
            return "its role and its status disagree."
        for peer in self.by_identity.values():
            for part in ("tokenizer", "weights"):
                theirs, ours = (getattr(status, f"{part}_fingerprint") for status in (newcomer, peer.status))
                if theirs and ours and theirs != ours:
                    return (
                        f"its {part} fingerprint is {theirs}, and the {peer.status.role} on "
                        f"{peer.status.host} has {ours}. Give every stage the same model."
                    )
        return None

    def room(self, role: str, priority: int) -> int:
        return sum(peer.room(priority) for peer in self.unreserved(role))

    def least_loaded(self, role: str) -> Peer | None:
        return min(self.unreserved(role), key=lambda peer: peer.load, default=None)

    def worker_for(self, prompt: Sequence[int], priority: int, tenant: str = "") -> Peer | None:
        """Weighs each worker's load against how much of the prompt it has probably cached."""
        workers = self.unreserved("worker")
        if len(workers) <= 1:
            return next(iter(workers), None)
        prefixes = _prefix_hashes(prompt, tenant)

        def cost(peer: Peer) -> tuple[bool, int]:
            cached = sum(prefix in peer.prefixes for prefix in prefixes) * _PREFIX_STRIDE
            return peer.room(priority) == 0, peer.load * _TOKENS_PER_SEQUENCE - cached

        chosen = min(workers, key=cost)
        for prefix in reversed(prefixes):
            chosen.prefixes[prefix] = None
            chosen.prefixes.move_to_end(prefix)
        while len(chosen.prefixes) > _PREFIXES_REMEMBERED:
            chosen.prefixes.popitem(last=False)
        return chosen


def _prefix_hashes(prompt: Sequence[int], tenant: str) -> list[int]:
    hashes = [zlib.crc32(tenant.encode())]
    for end in range(_PREFIX_STRIDE, len(prompt) + 1, _PREFIX_STRIDE):
        hashes.append(hash((hashes[-1], *prompt[end - _PREFIX_STRIDE : end])))
    return hashes[1:]
