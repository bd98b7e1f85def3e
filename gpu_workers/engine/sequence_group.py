"""The parts of a job that run independently, and how each takes its sampler outputs."""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Protocol

from gpu_workers.engine.outputs import EngineOutput, OutputToken
from gpu_workers.engine.sequence import Sequence
from gpu_workers.sampling.beam_search import BeamSearch
from gpu_workers.sampling.interface import SamplerOutput, TopLogprobs
from tokenline.errors import GenerationFailed
from tokenline.protocol.messages import BeamStep, BeamToken, LiveBeam


class BeamScheduler(Protocol):
    def fork(self, parent: Sequence) -> Sequence: ...

    def remove_sequence(self, sequence: Sequence) -> None: ...


class SingleSequenceGroup:
    def __init__(self, sequence: Sequence) -> None:
        self.sequences = [sequence]
        self.finished = False

    def update(self, sequence: Sequence, sampled: list[SamplerOutput], output: EngineOutput) -> None:
        if sequence.num_unscored_tokens == sequence.num_prompt_tokens:
            # No row predicts a prompt's first token, so it is reported with no logprob.
            output.tokens.append(self._advance(sequence, sequence.prompt.token_ids[0], None, [], 0))
        for one in sampled:
            if not self.finished:
                token = self._advance(sequence, one.token_id, one.logprob, one.top_logprobs, one.rank)
                output.tokens.append(token)

    def _advance(
        self, sequence: Sequence, token: int, logprob: float | None, top_logprobs: TopLogprobs, rank: int
    ) -> OutputToken:
        if sequence.scores_prompt:
            position = sequence.num_tokens - sequence.num_unscored_tokens
        else:
            position = len(sequence.output_ids)
        if sequence.num_unscored_tokens:
            sequence.num_unscored_tokens -= 1
            nothing_follows = sequence.num_unscored_tokens == 0 and sequence.max_tokens == 0
            finish_reason = "length" if nothing_follows else None
        else:
            finish_reason = sequence.rules.finish_reason(sequence, token)
            if not finish_reason:
                sequence.append_token(token)
        self.finished = finish_reason is not None
        return OutputToken(
            sequence.attempt, sequence.seq_group, position, token, logprob, top_logprobs, finish_reason, rank
        )


class BeamSearchGroup:
    """The search advances once every beam has its candidates, whichever steps they came in."""

    def __init__(self, sequence: Sequence, is_alone: bool) -> None:
        """`is_alone`: it is the job's only search."""
        self.sequences = [sequence]
        # For each step of the search that has yet to be sent: its beams, and the tokens that became final.
        self.unsent: deque[tuple[list[LiveBeam], Iterator[BeamToken]]] = deque()
        self._attempt = sequence.attempt
        self._seq_group = sequence.seq_group
        self._is_alone = is_alone
        first_choice = sequence.seq_group * sequence.sampling.n
        self._search = BeamSearch(sequence.sampling, sequence.max_tokens, first_choice)
        self._candidates: dict[Sequence, TopLogprobs] = {}
        self._num_sent = 0

    @property
    def finished(self) -> bool:
        return not (self.sequences or self.unsent)

    def update(self, sequence: Sequence, sampled: list[SamplerOutput], output: EngineOutput) -> None:
        self._candidates[sequence] = sampled[0].top_logprobs

    def advance_search(self, scheduler: BeamScheduler, output: EngineOutput) -> None:
        if behind := [sequence for sequence in self.sequences if sequence not in self._candidates]:
            if not all(sequence.block_table for sequence in behind):
                # Beams that wait for the others must not hold the blocks that those need.
                for sequence in self._candidates:
                    scheduler.remove_sequence(sequence)
            return
        beams, tokens = self._search.advance([self._candidates.pop(parent) for parent in self.sequences])
        if not beams and not self._search.has_finished_hypothesis:
            output.failures[self._attempt] = GenerationFailed("No beam can go on: every token is banned.")
            return
        self.unsent.append((beams, tokens))
        self._replace_sequences(beams, scheduler)

    def send(self, max_tokens: int, output: EngineOutput) -> int:
        """Sends unsent steps until they have `max_tokens` tokens. Returns how many they had.

        A whole reply can become final at once. A lone search sends it as several steps, which leaves its
        events as they were. Several searches' events are interleaved by step, so those keep theirs whole.
        """
        num_tokens = 0
        while self.unsent and num_tokens < max_tokens:
            beams, tokens = self.unsent.popleft()
            limit = max_tokens - num_tokens if self._is_alone else None
            page = tuple(islice(tokens, limit))
            if len(page) == limit:
                self.unsent.appendleft(([], tokens))
            if beams or page:
                step = BeamStep(self._attempt, self._seq_group, self._num_sent, tuple(beams), page)
                output.beam_steps.append(step)
                self._num_sent += 1
            num_tokens += len(page)
        return num_tokens

    def _replace_sequences(self, beams: list[LiveBeam], scheduler: BeamScheduler) -> None:
        parents, self.sequences = self.sequences, []
        surviving = {beam.parent for beam in beams}
        for index, parent in enumerate(parents):
            if index not in surviving:
                scheduler.remove_sequence(parent)
        for beam in beams:
            parent = parents[beam.parent]
            # A running parent becomes its own first child, which saves a fork.
            can_reuse = parent.block_table and parent not in self.sequences
            self.sequences.append(parent if can_reuse else scheduler.fork(parent))
        for sequence, beam in zip(self.sequences, beams, strict=True):
            sequence.append_token(beam.token_id)


SequenceGroup = SingleSequenceGroup | BeamSearchGroup
