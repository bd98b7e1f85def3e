"""The broker's view of one unfinished request."""

from dataclasses import dataclass, field
from typing import NamedTuple

from broker.resume import ResumeReader
from tokenline.protocol.request import INTERACTIVE_PRIORITY
from tokenline.store.operations import Summary


class Route(NamedTuple):
    """Requests with the same one wait in the same queue, and for the same stages."""

    # The key of a model.
    queue: str
    # As it is stored. Empty until the request is accepted, and so on the way to a tokenizer.
    fingerprint: str = ""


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
    # That of its model, when it was sent.
    version: str = ""
    # The KV cache of the worker that it was last sent to.
    kv_cache_id: str = ""
    # One that was running in Redis when this broker learned of the request.
    inherited_attempt: str = ""
    # What it adds to the load of each of those stages. It falls as the request's sequences finish.
    slots: int = 1
    # What earlier attempts logged, while that is being read.
    resume_reader: ResumeReader | None = None
    # How many of its worker's heartbeats have reported progress with this attempt.
    progress_reports: int = 0
    # The store operation whose result it is waiting for.
    pending_operation: object | None = None

    @property
    def id(self) -> str:
        return self.summary.id

    @property
    def route(self) -> Route:
        return Route(self.summary.queue, self.summary.fingerprint)

    @property
    def is_background(self) -> bool:
        """Whether it gives way to other tenants' work, as an interactive request never does."""
        return self.summary.queue_class != "interactive" and self.summary.priority > INTERACTIVE_PRIORITY
