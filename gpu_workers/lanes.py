"""Applies picks to the independent parts of a job: single sequences, and beam searches."""

from dataclasses import dataclass, field
from typing import NamedTuple

from gpu_workers.batch import Pick
from gpu_workers.beam_search import BeamSearch, Candidates
from gpu_workers.scheduler import Scheduler
from gpu_workers.sequence import Sequence
from tokenline.errors import GenerationFailed, TokenlineError
from tokenline.messages import BeamStep


class Token(NamedTuple):
    owner: str
    lane: int
    position: int
    token_id: int
    # None for the first token of an echoed prompt.
    logprob: float | None
    top_logprobs: list[tuple[int, float]]
    finish_reason: str | None


@dataclass
class StepResult:
    tokens: list[Token] = field(default_factory=list)
    beams: list[BeamStep] = field(default_factory=list)
    failures: dict[str, TokenlineError] = field(default_factory=dict)
    ended: set[str] = field(default_factory=set)


class SingleLane:
    def __init__(self, sequence: Sequence) -> None:
        self.sequences = [sequence]
        self.finished = False

    def take(self, sequence: Sequence, picks: list[Pick], result: StepResult) -> None:
        if sequence.unscored == sequence.prompt_length:
            self._report(sequence, sequence.tokens[0], None, [], result)
        for pick in picks:
            if not self.finished:
                self._report(sequence, *pick, result)

    def _report(
        self, sequence: Sequence, token: int, logprob: float | None, top: Candidates, result: StepResult
    ) -> None:
        position = len(sequence.tokens) - sequence.unscored if sequence.sampling.echo else sequence.generated
        if sequence.unscored:
            sequence.unscored -= 1
            reason = "length" if sequence.unscored == sequence.max_tokens == 0 else None
        elif not (reason := sequence.finish_reason(token)):
            sequence.extend([token])
        self.finished = reason is not None
        result.tokens.append(Token(sequence.owner, sequence.lane, position, token, logprob, top, reason))


class BeamLane:
    """The search moves once every beam has its candidates, whichever steps they came in."""

    def __init__(self, sequence: Sequence) -> None:
        self.sequences = [sequence]
        self.finished = False
        self._search = BeamSearch(sequence.sampling, sequence.max_tokens, sequence.lane * sequence.sampling.n)
        self._candidates: dict[Sequence, Candidates] = {}

    def take(self, sequence: Sequence, picks: list[Pick], result: StepResult) -> None:
        self._candidates[sequence] = picks[0][2]

    def settle(self, scheduler: Scheduler, result: StepResult) -> None:
        if len(self._candidates) < len(self.sequences):
            # Beams that wait for the others must not hold the room that those need.
            for sequence in self._candidates:
                scheduler.remove(sequence)
            return
        parents, step = self.sequences, self._search.steps
        beams, tokens = self._search.advance([self._candidates.pop(parent) for parent in parents])
        if not beams and not tokens:
            result.failures[parents[0].owner] = GenerationFailed("No beam can go on: every token is banned.")
            return
        result.beams.append(BeamStep(parents[0].owner, parents[0].lane, step, tuple(beams), tuple(tokens)))
        self.finished = not beams
        for index in set(range(len(parents))) - {beam.parent for beam in beams}:
            scheduler.remove(parents[index])
        self.sequences = []
        for beam in beams:
            parent = parents[beam.parent]
            # A parent's first child goes on in its place, and costs nothing.
            reused = parent.blocks and parent not in self.sequences
            self.sequences.append(parent if reused else scheduler.fork(parent))
        for sequence, beam in zip(self.sequences, beams, strict=True):
            sequence.extend([beam.token_id])
