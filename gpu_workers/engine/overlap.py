"""Plans each step while the device runs the one before, whose tokens it does not know yet.

The device runs a forward pass, its sampling, and the next forward pass in that order. The host launches a
step's sampling only once it has the last step's tokens, so penalties, bad words and grammars see them all.
"""

import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple, Protocol

from gpu_workers.batch import Batch
from gpu_workers.engine.batch_builder import build_sampler_inputs
from gpu_workers.engine.chunks import ScheduledChunk
from gpu_workers.engine.grammar_runner import GrammarRunner
from gpu_workers.engine.scheduler import Scheduler
from gpu_workers.engine.sequence import Sequence
from gpu_workers.kv_cache.spec import BLOCK_SIZE
from gpu_workers.sampling.interface import SamplerInput, SamplerOutput


class AsyncModel(Protocol):
    """Neither call waits for the device."""

    def forward(self, batch: Batch) -> None:
        """Its input ids may be pending tokens of the last sampling."""

    def launch_sampling(self, inputs: list[SamplerInput]) -> Callable[[], list[SamplerOutput]]:
        """Returns what waits for the outputs."""


class _LaunchedStep(NamedTuple):
    chunks: list[ScheduledChunk]
    wait_for_outputs: Callable[[], list[SamplerOutput]]
    launched_at: float


class StepOverlap:
    """Holds the step that the device is running."""

    def __init__(self, model: AsyncModel, scheduler: Scheduler, grammars: GrammarRunner) -> None:
        self.model = model
        self.last_step_seconds = 0.0
        self._scheduler = scheduler
        self._grammars = grammars
        self._launched: _LaunchedStep | None = None
        self._with_pending_tokens: list[Sequence] = []

    @property
    def is_running(self) -> bool:
        return self._launched is not None

    def add_pending_tokens(self) -> bool:
        """Lets the running step's sequences be planned again. False if its outputs decide the next plan."""
        assert self._launched
        chunks, sampling = self._launched.chunks, []
        for sequence, _, _, num_logits, draft_tokens in chunks:
            if num_logits:
                if draft_tokens or sequence.num_unscored_tokens or sequence.rules.num_beam_candidates:
                    return False
                sampling.append(sequence)
        if self._scheduler.would_speculate(chunks):
            return False
        for index, sequence in enumerate(sampling):
            if len(sequence.output_ids) + 1 < sequence.max_tokens and not sequence.is_removed:
                sequence.append_pending_token(index)
                self._with_pending_tokens.append(sequence)
        self._hold_back_slow_grammars()
        return True

    def collect(self) -> tuple[list[ScheduledChunk], list[SamplerOutput]]:
        """Waits for the running step. Its sequences lose their pending tokens, and await the real ones."""
        assert self._launched
        launched, self._launched = self._launched, None
        for sequence in self._with_pending_tokens:
            sequence.drop_pending_token()
        self._with_pending_tokens = []
        outputs = launched.wait_for_outputs()
        self.last_step_seconds = time.perf_counter() - launched.launched_at
        return launched.chunks, outputs

    def launch_sampling(self, chunks: list[ScheduledChunk]) -> None:
        """Of the last forward pass, whose sequences now have all of their tokens."""
        self._grammars.prepare_masks(self.last_step_seconds)
        kept, first_rows, next_row = [], [], 0
        for chunk in chunks:
            sequence, _, end, num_logits, draft_tokens = chunk
            if sequence.is_removed:
                pass
            elif sequence.grammar and end == sequence.num_tokens and not sequence.can_sample:
                self._scheduler.take_back_last_row(sequence)
            else:
                kept.append(chunk)
                first_rows.append(next_row)
                if end % BLOCK_SIZE == 0:
                    self._scheduler.cache_last_block(sequence)
            next_row += num_logits + len(draft_tokens)
        wait_for_outputs = self.model.launch_sampling(build_sampler_inputs(kept, first_rows))
        self._launched = _LaunchedStep(kept, wait_for_outputs, time.perf_counter())

    def _hold_back_slow_grammars(self) -> None:
        """A sequence sits the next step out, unless its mask is likely to be ready in time for sampling."""
        states = [sequence.grammar for sequence in self._with_pending_tokens if sequence.grammar]
        num_masks = Counter(state.job_grammar for state in states)
        quick = self._grammars.quick_grammars(num_masks, self.last_step_seconds)
        for state in states:
            if state.job_grammar not in quick:
                state.bitmask = None
