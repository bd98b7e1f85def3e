"""Runs jobs to their end, a step at a time: schedule, execute the model, update the sequences."""

import time
from collections import Counter
from collections.abc import Callable, Collection

from gpu_workers.batch import Batch
from gpu_workers.engine.adapter_slots import AdapterLoader, AdapterSlots
from gpu_workers.engine.attempt import Attempt
from gpu_workers.engine.batch_builder import build_batch, build_sampler_inputs
from gpu_workers.engine.chunks import ScheduledChunk, SchedulerOutput
from gpu_workers.engine.config import SchedulerConfig
from gpu_workers.engine.grammar import CompileGrammar
from gpu_workers.engine.grammar_runner import GrammarRunner
from gpu_workers.engine.outputs import EngineOutput
from gpu_workers.engine.overlap import AsyncModel, StepOverlap
from gpu_workers.engine.scheduler import Scheduler
from gpu_workers.engine.sequence import Sequence
from gpu_workers.engine.sequence_factory import SequenceFactory, Unfinished
from gpu_workers.engine.sequence_group import BeamSearchGroup
from gpu_workers.sampling.interface import NO_TOKEN, SamplerInput, SamplerOutput
from tokenline.errors import ContextLengthExceeded, GenerationFailed, UnsupportedParameter
from tokenline.protocol.request import Job

ExecuteModel = Callable[[Batch, list[SamplerInput]], list[SamplerOutput]]

# For one attempt in one step. On average a job's searches make at most half as many final.
_MAX_BEAM_TOKENS_SENT = 2048


class Engine:
    """A job is known by its attempt's name, and is forgotten when it ends."""

    def __init__(
        self,
        config: SchedulerConfig,
        execute_model: ExecuteModel,
        compile_grammar: CompileGrammar,
        adapter_loader: AdapterLoader | None = None,
        async_model: AsyncModel | None = None,
    ) -> None:
        """An `async_model` takes the place of `execute_model`, and a step's tokens then come a call later."""
        self.scheduler = Scheduler(config)
        self.attempts = self.scheduler.tenants.attempts
        # The attempts that a finished step has worked on, and how many sequences each has left.
        self.progress: dict[str, int] = {}
        self._execute_model = execute_model
        self._grammars = GrammarRunner(compile_grammar)
        self._adapters = adapter_loader and AdapterSlots(
            config.max_loras, adapter_loader, self.scheduler.update_throttled
        )
        self._overlap = async_model and StepOverlap(async_model, self.scheduler, self._grammars)
        self._last_step_seconds = 0.0
        # Searches with steps to send, by attempt and sequence group.
        self._sending: dict[tuple[str, int], BeamSearchGroup] = {}

    @property
    def loaded_adapters(self) -> Collection[str]:
        return self._adapters.loaded_ids if self._adapters else ()

    @property
    def waiting_for_adapters(self) -> list[str]:
        return self._adapters.waiting_attempts if self._adapters else []

    def add(
        self,
        attempt: str,
        job: Job,
        unfinished: Unfinished | None = None,
        priority: int = 0,
        background: bool = False,
    ) -> None:
        """Starts every sequence group, or continues only those in `unfinished`."""
        seq_groups: Unfinished = job.fresh_seq_groups()
        if unfinished is not None:
            seq_groups = {index: tokens for index, tokens in unfinished.items() if index in seq_groups}
        if not seq_groups:
            return
        self._check_lengths(job, seq_groups)
        if job.adapter and not (self._adapters and job.adapter.id):
            problem = "it has no id" if self._adapters else "it runs no LoRA adapters"
            raise UnsupportedParameter(f"The worker cannot use {job.adapter.source}: {problem}.", "model")
        grammar = self._grammars.add(job.grammar) if job.grammar else None
        factory = SequenceFactory(attempt, job, seq_groups, grammar)
        state = Attempt(attempt, factory, priority, background)
        self.scheduler.add(state)
        if job.adapter and self._adapters:
            self._adapters.add(state, job.adapter)

    def abort(self, attempt: str, seq_group: int | None = None) -> None:
        """Drops one sequence group, or all of them. What has already ended is passed over."""
        state = self.attempts.get(attempt)
        if state is None:
            return
        if seq_group is not None:
            self.scheduler.remove_group(state, seq_group)
        if seq_group is None or not state.num_groups:
            self.scheduler.remove(state)
            self.progress.pop(attempt, None)
            if state.grammar:
                self._grammars.remove(state.grammar)
            if state.job.adapter and self._adapters:
                self._adapters.remove(state, state.job.adapter)
        elif attempt in self.progress:
            self.progress[attempt] = state.num_unfinished_sequences

    def set_throttled(self, attempt: str, throttled: bool) -> None:
        """A throttled attempt gets no rows. It keeps its blocks, as far as any running sequence does."""
        if state := self.attempts.get(attempt):
            self.scheduler.set_throttled(state, throttled)

    def step(self) -> EngineOutput:
        """If all that could run is waiting for a grammar or an adapter, this waits a moment too."""
        output = EngineOutput()
        if self._adapters:
            output.failures = self._adapters.begin_step()
        if self._overlap:
            self._launch_and_collect(self._overlap, output)
        else:
            self._run_step(output)
        has_sent_beams = self._send_beam_steps(output)
        self._abort_failed(output)
        if not (output.ran_model or has_sent_beams or (self._overlap and self._overlap.is_running)):
            output.is_blocked = not self._grammars.is_busy
            self._grammars.wait()
            if self._adapters and self._adapters.is_loading:
                output.is_blocked = False
                self._adapters.wait()
        return output

    def _run_step(self, output: EngineOutput) -> None:
        self._grammars.prepare_masks(self._last_step_seconds)
        scheduled = self.scheduler.schedule()
        if scheduled.chunks:
            batch, sampler_inputs = self._build_batch(scheduled), build_sampler_inputs(scheduled.chunks)
            start = time.perf_counter()
            sampler_outputs = self._execute_model(batch, sampler_inputs)
            self._last_step_seconds = time.perf_counter() - start
            self._update_from_output(scheduled.chunks, sampler_outputs, output)

    def _launch_and_collect(self, overlap: StepOverlap, output: EngineOutput) -> None:
        """Launches the next step, if it can before it waits for the one that is running."""
        self._grammars.prepare_masks(overlap.last_step_seconds)
        if overlap.is_running and not overlap.add_pending_tokens():
            self._collect(overlap, output)
            self._grammars.prepare_masks(overlap.last_step_seconds)
        scheduled = self.scheduler.schedule()
        if scheduled.chunks:
            overlap.model.forward(self._build_batch(scheduled))
        if overlap.is_running:
            self._collect(overlap, output)
        if scheduled.chunks:
            overlap.launch_sampling(scheduled.chunks)

    def _collect(self, overlap: StepOverlap, output: EngineOutput) -> None:
        self._update_from_output(*overlap.collect(), output)
        self._abort_failed(output)

    def _build_batch(self, scheduled: SchedulerOutput) -> Batch:
        batch = build_batch(scheduled)
        if self.loaded_adapters:
            handles = [self.attempts[chunk.sequence.attempt].adapter_handle for chunk in scheduled.chunks]
            batch.adapter_handles.extend(handles if any(handles) else ())
        return batch

    def _abort_failed(self, output: EngineOutput) -> None:
        for attempt in output.failures:
            self.abort(attempt)
            output.ended.add(attempt)

    def _check_lengths(self, job: Job, seq_groups: Unfinished) -> None:
        groups_per_prompt, limit = (
            job.sampling.seq_groups_per_prompt,
            self.scheduler.config.max_sequence_tokens,
        )
        for index in sorted({seq_group // groups_per_prompt for seq_group in seq_groups}):
            length = len(job.prompts[index]) + job.max_tokens[index]
            if length > limit:
                raise ContextLengthExceeded(
                    f"The request needs {length} tokens, and its worker holds {limit}."
                )

    def _update_from_output(
        self, chunks: list[ScheduledChunk], sampler_outputs: list[SamplerOutput], output: EngineOutput
    ) -> None:
        output.ran_model = True
        searches: dict[tuple[str, int], BeamSearchGroup] = {}
        end_row = 0
        for chunk in chunks:
            sequence, _, _, num_logits, draft_tokens = chunk
            first_row = end_row
            end_row += num_logits + len(draft_tokens)
            if sequence.is_removed:
                continue
            attempt = self.attempts[sequence.attempt]
            if sequence.attempt not in self.progress:
                self.progress[sequence.attempt] = attempt.num_unfinished_sequences
            if sequence.prompt.num_prefilled_tokens < sequence.num_prompt_tokens:
                _count_cached_tokens(attempt, chunk, output)
            sampled = sampler_outputs[first_row:end_row]
            if draft_tokens:
                sampled = _verify_drafts(sampled, draft_tokens)
            if error := _generation_error(sequence, sampled):
                output.failures[sequence.attempt] = error
            elif sampled:
                group = attempt.groups[sequence.seq_group]
                group.update(sequence, sampled, output)
                if draft_tokens:
                    self.scheduler.accept_draft_tokens(chunk, num_accepted=len(sampled) - 1)
                if isinstance(group, BeamSearchGroup):
                    searches[sequence.attempt, sequence.seq_group] = group
                elif group.finished:
                    self._finish_group(sequence.attempt, sequence.seq_group, output)
        for search in searches.values():
            search.advance_search(self.scheduler, output)
        self._sending |= searches

    def _send_beam_steps(self, output: EngineOutput) -> bool:
        """False if there were none that could be sent."""
        num_sent: Counter[str] = Counter()
        for (name, seq_group), search in list(self._sending.items()):
            attempt = self.attempts.get(name)
            is_aborted = attempt is None or attempt.groups.get(seq_group) is not search
            if attempt and not is_aborted and not attempt.throttled:
                num_sent[name] += search.send(_MAX_BEAM_TOKENS_SENT - num_sent[name], output)
                if search.finished:
                    self._finish_group(name, seq_group, output)
            if is_aborted or not search.unsent:
                del self._sending[name, seq_group]
        return bool(num_sent)

    def _finish_group(self, attempt: str, seq_group: int, output: EngineOutput) -> None:
        self.abort(attempt, seq_group)
        if attempt not in self.attempts:
            output.ended.add(attempt)


def _count_cached_tokens(attempt: Attempt, chunk: ScheduledChunk, output: EngineOutput) -> None:
    prompt, sampling = chunk.sequence.prompt, chunk.sequence.sampling
    # One choice computes all of a scored prompt, whatever the others find in the cache.
    prompt.count_chunk(chunk.start if sampling.prompt_logprobs is None else 0, chunk.end)
    if prompt.num_cached_tokens and prompt.num_prefilled_tokens == prompt.num_tokens:
        attempt.num_cached_tokens += prompt.num_cached_tokens
        output.cached_tokens[attempt.name] = attempt.num_cached_tokens


def _verify_drafts(sampled: list[SamplerOutput], draft_tokens: tuple[int, ...]) -> list[SamplerOutput]:
    """The outputs up to the first one that differs from its draft. Later rows had a wrong input."""
    for index, draft in enumerate(draft_tokens):
        # A draft row that fails to sample is dropped. The next step recomputes it and reports the error.
        if sampled[index].token_id != draft or sampled[index + 1].token_id == NO_TOKEN:
            return sampled[: index + 1]
    return sampled


def _generation_error(sequence: Sequence, sampled: list[SamplerOutput]) -> GenerationFailed | None:
    if sequence.grammar and (problem := sequence.grammar.error):
        return GenerationFailed(f"The grammar failed at position {len(sequence.output_ids)}: {problem[:300]}")
    for one in sampled:
        if one.token_id == NO_TOKEN:
            return GenerationFailed(
                f"No token can be picked at position {len(sequence.output_ids)}: "
                "the model's logits are not finite, or every token is banned."
            )
    return None
