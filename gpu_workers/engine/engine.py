"""Runs jobs to their end, a step at a time: schedule, execute the model, update the sequences."""

from collections import Counter, abc
from collections.abc import Callable, Iterator, Mapping

from gpu_workers.batch import Batch
from gpu_workers.engine.batch_builder import build_batch
from gpu_workers.engine.outputs import EngineOutput
from gpu_workers.engine.scheduler import ScheduledChunk, Scheduler, SchedulerConfig
from gpu_workers.engine.sequence import Sequence
from gpu_workers.engine.sequence_group import BeamSearchGroup, SequenceGroup, SingleSequenceGroup
from gpu_workers.sampling.interface import NO_TOKEN, SamplerInput, SamplerOutput
from tokenline.errors import GenerationFailed, TokenlineError
from tokenline.protocol.request import Job
from tokenline.runtime.grammars import Matcher

ExecuteModel = Callable[[Batch, list[SamplerInput]], list[SamplerOutput]]
# Builds a matcher from a grammar and its end-of-sequence token.
CompileGrammar = Callable[[str, int], Matcher]
# For each sequence group that has yet to finish, the tokens that earlier attempts logged.
Unfinished = Mapping[int, abc.Sequence[int]]


class Engine:
    """A job is known by its attempt's name, and is forgotten when it ends."""

    def __init__(
        self, config: SchedulerConfig, execute_model: ExecuteModel, compile_grammar: CompileGrammar
    ) -> None:
        self.scheduler = Scheduler(config)
        self.attempts: dict[str, dict[int, SequenceGroup]] = {}
        self._execute_model = execute_model
        self._compile_grammar = compile_grammar

    def add(self, attempt: str, job: Job, unfinished: Unfinished | None = None, priority: int = 0) -> None:
        """Starts every sequence group, or continues only those in `unfinished`."""
        if unfinished is None:
            unfinished = job.fresh_seq_groups()
        group_type = BeamSearchGroup if job.sampling.beam_width > 1 else SingleSequenceGroup
        try:
            for sequence in self._make_sequences(attempt, job, unfinished):
                self.scheduler.add(sequence, priority)
                self.attempts.setdefault(attempt, {})[sequence.seq_group] = group_type(sequence)
        except TokenlineError:
            self.abort(attempt)
            raise

    def abort(self, attempt: str, seq_group: int | None = None) -> None:
        """Drops one sequence group, or all of them. What has already ended is passed over."""
        groups = self.attempts.get(attempt, {})
        for index in list(groups) if seq_group is None else [seq_group]:
            if group := groups.pop(index, None):
                for sequence in group.sequences:
                    self.scheduler.remove(sequence)
        if not groups:
            self.attempts.pop(attempt, None)

    def step(self) -> EngineOutput:
        scheduled = self.scheduler.schedule()
        if not scheduled.chunks:
            return EngineOutput()
        batch, sampler_inputs = build_batch(scheduled)
        sampler_outputs = self._execute_model(batch, sampler_inputs)
        return self._update_from_output(scheduled.chunks, sampler_outputs)

    def _make_sequences(self, attempt: str, job: Job, unfinished: Unfinished) -> Iterator[Sequence]:
        groups_per_prompt = job.sampling.seq_groups_per_prompt
        grammar = self._compile_grammar(job.grammar.text, job.grammar.eos) if job.grammar else None
        # Each prompt of a list samples as it would alone, except that repeats of one prompt differ.
        rng_streams_used: Counter[tuple[int, ...]] = Counter()
        for index, (prompt, max_tokens) in enumerate(zip(job.prompts, job.max_tokens, strict=True)):
            for offset in range(groups_per_prompt):
                seq_group = index * groups_per_prompt + offset
                if seq_group in unfinished:
                    yield Sequence(
                        attempt=attempt,
                        seq_group=seq_group,
                        prompt=prompt,
                        logged_tokens=unfinished[seq_group],
                        max_tokens=max_tokens,
                        sampling=job.sampling,
                        rng_stream=rng_streams_used[prompt] + offset,
                        grammar=grammar and grammar.deep_copy(),
                        cache_salt=job.tenant,
                    )
            rng_streams_used[prompt] += groups_per_prompt

    def _update_from_output(
        self, chunks: list[ScheduledChunk], sampler_outputs: list[SamplerOutput]
    ) -> EngineOutput:
        output = EngineOutput()
        updated: dict[tuple[str, int], SequenceGroup] = {}
        end_row = 0
        for chunk in chunks:
            sequence, first_row = chunk.sequence, end_row
            end_row += chunk.num_logits + len(chunk.draft_tokens)
            sampled = sampler_outputs[first_row:end_row]
            if chunk.draft_tokens:
                sampled = _verify_drafts(sampled, chunk.draft_tokens)
            if error := _generation_error(sequence, sampled):
                output.failures[sequence.attempt] = error
            elif sampled:
                group = self.attempts[sequence.attempt][sequence.seq_group]
                group.update(sequence, sampled, output)
                updated[sequence.attempt, sequence.seq_group] = group
                if chunk.draft_tokens:
                    self.scheduler.accept_draft_tokens(chunk, num_accepted=len(sampled) - 1)
        for (attempt, index), group in updated.items():
            if isinstance(group, BeamSearchGroup):
                group.advance_search(self.scheduler, output)
            if group.finished:
                self.abort(attempt, index)
        for attempt in output.failures:
            self.abort(attempt)
        finished = {attempt for attempt, _ in updated if attempt not in self.attempts}
        output.ended = finished | output.failures.keys()
        return output


def _verify_drafts(sampled: list[SamplerOutput], draft_tokens: tuple[int, ...]) -> list[SamplerOutput]:
    """The outputs up to the first one that differs from its draft. Later rows had a wrong input."""
    for index, draft in enumerate(draft_tokens):
        # A draft row that fails to sample is dropped. The next step recomputes it and reports the error.
        if sampled[index].token_id != draft or sampled[index + 1].token_id == NO_TOKEN:
            return sampled[: index + 1]
    return sampled


def _generation_error(sequence: Sequence, sampled: list[SamplerOutput]) -> GenerationFailed | None:
    if sequence.grammar and (problem := sequence.grammar.get_error()):
        return GenerationFailed(
            f"The grammar failed at position {sequence.num_output_tokens}: {problem[:300]}"
        )
    for one in sampled:
        if one.token_id == NO_TOKEN:
            return GenerationFailed(
                f"No token can be picked at position {sequence.num_output_tokens}: "
                "the model's logits are not finite, or every token is banned."
            )
    return None
