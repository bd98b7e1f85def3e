"""The broker's view of one unfinished request."""

from dataclasses import dataclass, field

from tokenline.store.operations import Summary


@dataclass(eq=False)
class RequestState:
    """Holds no prompt or tokens, so a long queue costs little memory."""

    summary: Summary
    # The broker's epoch when this last changed. Reports from before then say nothing about it.
    epoch: int
    queued_at: float = 0.0
    attempt: str | None = None
    # Identities of the stages that the attempt was sent to, by role.
    assigned_to: dict[str, str] = field(default_factory=dict)
    # What it adds to the load of each of those stages.
    num_seqs: int = 1
    # The store operation whose result it is waiting for.
    pending_operation: object | None = None

    @property
    def id(self) -> str:
        return self.summary.id
