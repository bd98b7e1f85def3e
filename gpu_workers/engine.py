"""Runs jobs to their end, a step at a time: schedule, run, apply."""

from collections.abc import Callable, Mapping
from collections.abc import Sequence as Items
from typing import NamedTuple

from gpu_workers.batch import NO_TOKEN, Batch, Draw, Pick, build_batch
from gpu_workers.scheduler import Scheduler, SchedulerLimits
from gpu_workers.sequence import Sequence, sequences_of
from tokenline.errors import GenerationFailed, TokenlineError
from tokenline.request import Job

Runner = Callable[[Batch, list[Draw]], list[Pick]]


class Token(NamedTuple):
    owner: str
    choice: int
    position: int
    token_id: int
    logprob: float
    top_logprobs: list[tuple[int, float]]
    finish_reason: str | None


class StepResult(NamedTuple):
    tokens: list[Token]
    failures: dict[str, TokenlineError]


class Engine:
    """An owner is the name under which a job was added; it is forgotten when the job ends."""

    def __init__(self, limits: SchedulerLimits, runner: Runner) -> None:
        self.scheduler = Scheduler(limits)
        self.owners: dict[str, dict[int, Sequence]] = {}
        self._runner = runner

    def add(
        self, owner: str, job: Job, unfinished: Mapping[int, Items[int]] | None = None, priority: int = 0
    ) -> None:
        """Starts every choice, or continues those in `unfinished` from their tokens so far."""
        if unfinished is None:
            unfinished = dict.fromkeys(range(job.choices), ())
        try:
            for sequence in sequences_of(owner, job, unfinished):
                self.scheduler.add(sequence, priority)
                self.owners.setdefault(owner, {})[sequence.choice] = sequence
        except TokenlineError:
            self.remove(owner)
            raise

    def remove(self, owner: str, choice: int | None = None) -> None:
        """Stops one choice or all of them. What has already ended is passed over."""
        sequences = self.owners.get(owner, {})
        for index in list(sequences) if choice is None else [choice]:
            if sequence := sequences.pop(index, None):
                self.scheduler.remove(sequence)
        if not sequences:
            self.owners.pop(owner, None)

    def step(self) -> StepResult:
        result = StepResult([], {})
        plan = self.scheduler.plan()
        if not plan:
            return result
        picks = self._runner(*build_batch(plan))
        sampled = (chunk.sequence for chunk in plan if chunk.samples)
        for sequence, (token, logprob, top) in zip(sampled, picks, strict=True):
            owner, position = sequence.owner, sequence.generated
            if token == NO_TOKEN:
                result.failures[owner] = GenerationFailed(
                    f"No token can be picked at position {position}: "
                    "the model's logits are not finite, or every token is banned."
                )
                continue
            reason = sequence.append(token)
            result.tokens.append(Token(owner, sequence.choice, position, token, logprob, top, reason))
            if reason:
                self.remove(owner, sequence.choice)
        for owner in result.failures:
            self.remove(owner)
        return result
