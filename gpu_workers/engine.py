"""Runs jobs to their end, a step at a time: schedule, run, apply."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from collections.abc import Sequence as Items

from gpu_workers.batch import NO_TOKEN, Batch, Draw, Pick, build_batch
from gpu_workers.lanes import BeamLane, SingleLane, StepResult
from gpu_workers.scheduler import Chunk, Scheduler, SchedulerLimits
from gpu_workers.sequence import Sequence
from tokenline.errors import GenerationFailed, TokenlineError
from tokenline.grammars import Matcher
from tokenline.request import Job

Runner = Callable[[Batch, list[Draw]], list[Pick]]
# From a grammar and the token that ends it.
MatcherFactory = Callable[[str, int], Matcher]


class Engine:
    """An owner is the name under which a job was added; it is forgotten when the job ends."""

    def __init__(self, limits: SchedulerLimits, runner: Runner, matchers: MatcherFactory) -> None:
        self.scheduler = Scheduler(limits)
        self.owners: dict[str, dict[int, SingleLane | BeamLane]] = {}
        self._runner = runner
        self._matchers = matchers

    def add(
        self, owner: str, job: Job, unfinished: Mapping[int, Items[int]] | None = None, priority: int = 0
    ) -> None:
        """Starts every lane, or continues those in `unfinished` from their tokens so far."""
        kind = BeamLane if job.sampling.beam_width > 1 else SingleLane
        try:
            for sequence in self._sequences(
                owner, job, job.fresh_lanes() if unfinished is None else unfinished
            ):
                self.scheduler.add(sequence, priority)
                self.owners.setdefault(owner, {})[sequence.lane] = kind(sequence)
        except TokenlineError:
            self.remove(owner)
            raise

    def _sequences(self, owner: str, job: Job, unfinished: Mapping[int, Items[int]]) -> Iterator[Sequence]:
        sampling, each = job.sampling, job.sampling.lanes_per_prompt
        matcher = self._matchers(job.grammar.text, job.grammar.eos) if job.grammar else None
        # Each prompt of a list draws as it would alone, except that repeats of one prompt differ.
        streams: Counter[tuple[int, ...]] = Counter()
        for index, (prompt, max_tokens) in enumerate(zip(job.prompts, job.max_tokens, strict=True)):
            for offset in range(each):
                if (lane := index * each + offset) in unfinished:
                    stream, own = streams[prompt] + offset, matcher and matcher.deep_copy()
                    yield Sequence(
                        owner, lane, prompt, unfinished[lane], max_tokens, sampling, stream, own, job.tenant
                    )
            streams[prompt] += each

    def remove(self, owner: str, lane: int | None = None) -> None:
        """Stops one lane or all of them. What has already ended is passed over."""
        lanes = self.owners.get(owner, {})
        for index in list(lanes) if lane is None else [lane]:
            for sequence in lanes.pop(index).sequences if index in lanes else ():
                self.scheduler.remove(sequence)
        if not lanes:
            self.owners.pop(owner, None)

    def step(self) -> StepResult:
        result = StepResult()
        plan = self.scheduler.plan()
        if not plan:
            return result
        picks, taken = self._runner(*build_batch(plan, self.scheduler.take_copies())), 0
        touched: dict[tuple[str, int], SingleLane | BeamLane] = {}
        for chunk in plan:
            sequence, outputs = chunk.sequence, chunk.outputs + len(chunk.guesses)
            own, taken = picks[taken : taken + outputs], taken + outputs
            if chunk.guesses:
                own = _while_right(own, chunk)
            if error := _failure(sequence, own):
                result.failures[sequence.owner] = error
            elif own:
                lane = touched[sequence.owner, sequence.lane] = self.owners[sequence.owner][sequence.lane]
                lane.take(sequence, own, result)
                if chunk.guesses:
                    self.scheduler.confirm(chunk, right=len(own) - 1)
        for (owner, index), lane in touched.items():
            if isinstance(lane, BeamLane):
                lane.settle(self.scheduler, result)
            if lane.finished:
                self.remove(owner, index)
        for owner in result.failures:
            self.remove(owner)
        result.ended = {owner for owner, _ in touched if owner not in self.owners} | result.failures.keys()
        return result


def _while_right(picks: list[Pick], chunk: Chunk) -> list[Pick]:
    """A row after a wrong guess means nothing. One that fails is left to fail in a step of its own."""
    for index, guessed in enumerate(chunk.guesses):
        if picks[index][0] != guessed or picks[index + 1][0] == NO_TOKEN:
            return picks[: index + 1]
    return picks


def _failure(sequence: Sequence, picks: list[Pick]) -> GenerationFailed | None:
    if sequence.matcher and (problem := sequence.matcher.get_error()):
        return GenerationFailed(f"The grammar failed at position {sequence.generated}: {problem[:300]}")
    for token, _, _ in picks:
        if token == NO_TOKEN:
            return GenerationFailed(
                f"No token can be picked at position {sequence.generated}: "
                "the model's logits are not finite, or every token is banned."
            )
    return None
