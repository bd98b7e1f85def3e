"""The parts of a job that run independently, and how each takes its sampler outputs."""

from gpu_workers.engine.outputs import EngineOutput, OutputToken
from gpu_workers.engine.scheduler import Scheduler
from gpu_workers.engine.sequence import Sequence
from gpu_workers.sampling.beam_search import BeamSearch
from gpu_workers.sampling.interface import SamplerOutput, TopLogprobs
from tokenline.errors import GenerationFailed
from tokenline.protocol.messages import BeamStep, LiveBeam


class SingleSequenceGroup:
    def __init__(self, sequence: Sequence) -> None:
        self.sequences = [sequence]
        self.finished = False

    def update(self, sequence: Sequence, sampled: list[SamplerOutput], output: EngineOutput) -> None:
        if sequence.num_unscored_tokens == sequence.num_prompt_tokens:
            # No row predicts a prompt's first token, so it is echoed with no logprob.
            output.tokens.append(self._advance(sequence, sequence.token_ids[0], None, []))
        for one in sampled:
            if not self.finished:
                output.tokens.append(self._advance(sequence, one.token_id, one.logprob, one.top_logprobs))

    def _advance(
        self, sequence: Sequence, token: int, logprob: float | None, top_logprobs: TopLogprobs
    ) -> OutputToken:
        if sequence.sampling.echo:
            position = len(sequence.token_ids) - sequence.num_unscored_tokens
        else:
            position = sequence.num_output_tokens
        if sequence.num_unscored_tokens:
            sequence.num_unscored_tokens -= 1
            nothing_follows = sequence.num_unscored_tokens == 0 and sequence.max_tokens == 0
            finish_reason = "length" if nothing_follows else None
        else:
            finish_reason = sequence.finish_reason(token)
            if not finish_reason:
                sequence.append_tokens([token])
        self.finished = finish_reason is not None
        return OutputToken(
            sequence.attempt, sequence.seq_group, position, token, logprob, top_logprobs, finish_reason
        )


class BeamSearchGroup:
    """The search advances once every beam has its candidates, whichever steps they came in."""

    def __init__(self, sequence: Sequence) -> None:
        self.sequences = [sequence]
        self.finished = False
        first_choice = sequence.seq_group * sequence.sampling.n
        self._search = BeamSearch(sequence.sampling, sequence.max_tokens, first_choice)
        self._candidates: dict[Sequence, TopLogprobs] = {}

    def update(self, sequence: Sequence, sampled: list[SamplerOutput], output: EngineOutput) -> None:
        self._candidates[sequence] = sampled[0].top_logprobs

    def advance_search(self, scheduler: Scheduler, output: EngineOutput) -> None:
        if len(self._candidates) < len(self.sequences):
            # Beams that wait for the others must not hold the blocks that those need.
            for sequence in self._candidates:
                scheduler.remove(sequence)
            return
        attempt, seq_group = self.sequences[0].attempt, self.sequences[0].seq_group
        position = self._search.steps
        beams, tokens = self._search.advance([self._candidates.pop(parent) for parent in self.sequences])
        if not beams and not tokens:
            output.failures[attempt] = GenerationFailed("No beam can go on: every token is banned.")
            return
        output.beam_steps.append(BeamStep(attempt, seq_group, position, tuple(beams), tuple(tokens)))
        self.finished = not beams
        self._replace_sequences(beams, scheduler)

    def _replace_sequences(self, beams: list[LiveBeam], scheduler: Scheduler) -> None:
        parents, self.sequences = self.sequences, []
        surviving = {beam.parent for beam in beams}
        for index, parent in enumerate(parents):
            if index not in surviving:
                scheduler.remove(parent)
        for beam in beams:
            parent = parents[beam.parent]
            # A running parent becomes its own first child, which saves a fork.
            can_reuse = parent.block_table and parent not in self.sequences
            self.sequences.append(parent if can_reuse else scheduler.fork(parent))
        for sequence, beam in zip(self.sequences, beams, strict=True):
            sequence.append_tokens([beam.token_id])


SequenceGroup = SingleSequenceGroup | BeamSearchGroup
