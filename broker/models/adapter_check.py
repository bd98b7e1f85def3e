"""Has some workers read an adapter, and gathers what they say."""

from broker.peers import Peer
from tokenline.errors import ModelLoadFailed, TokenlineError, Unavailable
from tokenline.protocol.messages import AdapterChecked, Addressed, CheckAdapter
from tokenline.protocol.models import Adapter

_REPEAT_SECONDS = 1.0
# The adapter may be what ends them.
_MAX_LOST_WORKERS = 3


class AdapterCheck:
    def __init__(self, check_id: str, adapter: Adapter, no_worker_timeout: float, now: float) -> None:
        self._message = CheckAdapter(check_id, adapter)
        self._no_worker_timeout = no_worker_timeout
        self._had_worker_at = now
        self._asked_at: dict[str, float] = {}
        self._answers: dict[str, AdapterChecked] = {}

    def on_answer(self, worker: str, answer: AdapterChecked) -> None:
        self._answers[worker] = answer

    def advance(self, workers: list[Peer], outbox: list[Addressed], now: float) -> str | None:
        """The adapter's id, once all of the workers have it. Raises the error of one that cannot."""
        for answer in self._answers.values():
            if answer.error:
                raise ModelLoadFailed(answer.error.message, "source")
        adapter_ids = {answer.adapter_id for answer in self._answers.values()}
        if error := self._fault(adapter_ids, workers, now):
            raise error
        unanswered = [worker.identity for worker in workers if worker.identity not in self._answers]
        for identity in unanswered:
            if identity not in self._asked_at or now - self._asked_at[identity] >= _REPEAT_SECONDS:
                self._asked_at[identity] = now
                outbox.append((identity, self._message))
        return adapter_ids.pop() if adapter_ids and not unanswered else None

    def _fault(self, adapter_ids: set[str], workers: list[Peer], now: float) -> TokenlineError | None:
        source = self._message.adapter.source
        if len(adapter_ids) > 1:
            return ModelLoadFailed(f"The workers found different files at {source}.", "source")
        lost = self._asked_at.keys() - self._answers.keys() - {worker.identity for worker in workers}
        if len(lost) >= _MAX_LOST_WORKERS:
            return ModelLoadFailed(f"{len(lost)} workers ended while they were reading {source}.", "source")
        if workers:
            self._had_worker_at = now
        if now - self._had_worker_at > self._no_worker_timeout:
            return Unavailable(f"The adapter's model has had no worker for {self._no_worker_timeout:g} s.")
        return None
