"""Decides what each step computes: continuous batching with chunked prefill, over a paged prefix cache."""

from itertools import chain

from gpu_workers.engine import ngram_proposer
from gpu_workers.engine.admission import Admission
from gpu_workers.engine.attempt import Attempt
from gpu_workers.engine.chunks import ScheduledChunk, SchedulerOutput
from gpu_workers.engine.config import MAX_EXTRA_LOGITS, SchedulerConfig, SchedulerStats
from gpu_workers.engine.decode import Decodable, leave_out_costly_rows, share_rows
from gpu_workers.engine.kv_cache_manager import KVCacheManager
from gpu_workers.engine.prefill import PrefillPlan
from gpu_workers.engine.sequence import Sequence
from gpu_workers.engine.tenant import Tenant, Tenants
from gpu_workers.kv_cache.block_pool import AdoptedBlocks
from gpu_workers.kv_cache.spec import BLOCK_SIZE

__all__ = ["Scheduler", "SchedulerConfig"]

# A step that is not overlapped slows every row a little, while a draft token may only speed up its own.
_ROWS_PER_USEFUL_DRAFT = 4


class Scheduler:
    """Scheduled steps must all run, and in order: blocks are cached as soon as they are planned."""

    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        self.stats = SchedulerStats()
        self.tenants = Tenants()
        self._kv_cache = KVCacheManager(config)
        self.block_pool = self._kv_cache.pool
        self.side_cache = self._kv_cache.side_cache
        self._admission = Admission(config, self.tenants, self._kv_cache, self.stats)
        self._step = 0

    @property
    def num_running(self) -> int:
        """At most a step's worth. Sequences beyond that, which take turns, count as waiting."""
        return min(self.tenants.num_running, self.config.max_num_seqs)

    @property
    def num_waiting(self) -> int:
        return self.tenants.num_waiting + self.tenants.num_running - self.num_running

    def adopt(self, adopted: AdoptedBlocks) -> None:
        """Before the first step."""
        self.block_pool.adopt(adopted.blocks)
        if self.side_cache:
            self.side_cache.pool.adopt(adopted.side_units)
        self.stats.adopted_tokens = len(adopted.blocks) * BLOCK_SIZE

    def add(self, attempt: Attempt) -> None:
        self.tenants.add(attempt)

    def remove(self, attempt: Attempt) -> None:
        for sequence in list(attempt.running):
            self._admission.release(attempt, sequence)
        for group in attempt.groups.values():
            for sequence in group.sequences:
                sequence.is_removed = True
        self.tenants.remove(attempt)

    def remove_group(self, attempt: Attempt, seq_group: int) -> None:
        for sequence in attempt.pop_group(seq_group):
            self.remove_sequence(sequence)
            sequence.is_removed = True
        self.tenants.update(attempt)

    def remove_sequence(self, sequence: Sequence) -> None:
        attempt = self.tenants.attempts[sequence.attempt]
        if sequence.block_table:
            self._admission.release(attempt, sequence)
        elif sequence is attempt.unstarted:
            attempt.make_next_group()
        else:
            attempt.preempted.pop(sequence, None)
        self.tenants.update(attempt)

    def set_throttled(self, attempt: Attempt, throttled: bool) -> None:
        attempt.is_detokenizer_behind = throttled
        self.update_throttled(attempt)

    def update_throttled(self, attempt: Attempt) -> None:
        attempt.update_throttled()
        self.tenants.update(attempt)

    def fork(self, parent: Sequence) -> Sequence:
        """A clone that shares the parent's full blocks and copies its last, or waits if there is no room."""
        attempt, child = self.tenants.attempts[parent.attempt], parent.clone()
        if parent.block_table and self._kv_cache.can_fork:
            self._kv_cache.fork(parent, child, self.tenants.of(attempt))
            attempt.running[child] = None
        else:
            attempt.preempted[child] = None
        self.tenants.update(attempt)
        return child

    def schedule(self) -> SchedulerOutput:
        """Makes room, plans prefill, gives decoding sequences a token each, and then adds draft tokens."""
        self._step += 1
        config, num_preemptions = self.config, self.stats.preemptions
        if self.side_cache:
            self.side_cache.begin_step()
        decodable = self._find_decodable()
        self._admission.begin_step()
        if self.stats.preemptions != num_preemptions:
            decodable = self._still_running(decodable)
        if len(self.tenants.attempts) > 1 and self.tenants.num_running > len(decodable):
            leave_out_costly_rows(decodable, config.max_context_tokens_per_request)
        num_decodable = sum(map(len, decodable.values()))
        prefills = self._plan_prefills(decodable, num_decodable)
        num_rows = min(
            config.max_num_seqs - prefills.num_slots, config.max_num_batched_tokens - prefills.num_tokens
        )
        if num_decodable <= num_rows:
            decoding = list(chain.from_iterable(decodable.values()))
        else:
            decoding = share_rows(decodable, num_rows, self.tenants)
        chunks = [*map(self._decode_chunk, decoding), *prefills.chunks.values()]
        if not chunks:
            return SchedulerOutput([], [])
        if self.side_cache:
            for sequence, start, end, *_ in chunks:
                self._kv_cache.plan_side_cache(sequence, self._tenant_of(sequence), start, end)
        if config.num_speculative_tokens and len(chunks) >= self.tenants.num_active:
            self._add_draft_tokens(chunks, MAX_EXTRA_LOGITS - prefills.num_extra_logits)
        blocks_to_copy, self._kv_cache.blocks_to_copy = self._kv_cache.blocks_to_copy, []
        return SchedulerOutput(
            chunks,
            blocks_to_copy,
            self.side_cache,
            sealed_blocks=self.block_pool.take_newly_cached(),
            sealed_side_units=self.side_cache.pool.take_newly_cached() if self.side_cache else (),
        )

    def accept_draft_tokens(self, chunk: ScheduledChunk, num_accepted: int) -> None:
        """Keeps the keys and values of the accepted drafts, which the sequence must already have."""
        sequence, num_drafts = chunk.sequence, len(chunk.draft_tokens)
        sequence.num_computed_tokens = sequence.num_tokens - 1
        sequence.draft_backoff = ngram_proposer.next_backoff(sequence.draft_backoff, num_drafts, num_accepted)
        self.stats.draft_tokens += num_drafts
        self.stats.accepted_draft_tokens += num_accepted
        self._kv_cache.cache_full_blocks(sequence, chunk.end)
        if self.side_cache:
            self.side_cache.accept_draft_tokens(sequence)

    def would_speculate(self, chunks: list[ScheduledChunk]) -> bool:
        """Whether the next step has draft tokens enough to pay for planning it only after this one ends."""
        config = self.config
        has_spare_rows = self.tenants.num_active <= len(chunks) < config.max_speculative_batch_tokens
        if not (config.num_speculative_tokens and has_spare_rows):
            return False
        sequences = (chunk.sequence for chunk in chunks if chunk.num_logits and chunk.sequence.can_speculate)
        num_drafts = sum(len(_propose(sequence, config.num_speculative_tokens)) for sequence in sequences)
        return num_drafts * _ROWS_PER_USEFUL_DRAFT >= max(1, len(chunks))

    def cache_last_block(self, sequence: Sequence) -> None:
        """It may have been planned with a pending token, which is now known."""
        self._kv_cache.cache_full_blocks(sequence, sequence.num_computed_tokens - 1)

    def take_back_last_row(self, sequence: Sequence) -> None:
        """It was computed and cannot be sampled, so a later step computes it again."""
        sequence.num_computed_tokens -= 1
        # A recurrent state cannot be wound back.
        if self.config.num_state_slots:
            self._admission.preempt(sequence)

    def _tenant_of(self, sequence: Sequence) -> Tenant:
        return self.tenants.of(self.tenants.attempts[sequence.attempt])

    def _find_decodable(self) -> Decodable:
        """Also gives each a block for its newest token, which may pre-empt some of them."""
        decodable: Decodable = {}
        without_block = []
        for tenant in self.tenants.by_name.values():
            for attempt in tenant.running:
                if attempt.throttled:
                    continue
                ready = []
                for sequence in attempt.running:
                    if sequence.num_tokens - sequence.num_computed_tokens != 1:
                        continue
                    if attempt.grammar is None or sequence.can_sample:
                        ready.append(sequence)
                        if sequence.num_tokens > len(sequence.block_table) * BLOCK_SIZE:
                            without_block.append(sequence)
                if ready:
                    decodable[attempt] = ready
        for sequence in without_block:
            self._admission.grow(sequence)
        return decodable

    def _still_running(self, decodable: Decodable) -> Decodable:
        """Without those that were pre-empted, even if they have since started again."""
        remaining: Decodable = {}
        for attempt, sequences in decodable.items():
            prefilling = self.tenants.of(attempt).prefilling
            if kept := [one for one in sequences if one.block_table and one not in prefilling]:
                remaining[attempt] = kept
        return remaining

    def _plan_prefills(self, decodable: Decodable, num_decodable: int) -> PrefillPlan:
        config = self.config
        num_decodes = min(num_decodable, config.max_num_seqs)
        max_tokens = (
            max(config.max_prefill_tokens, num_decodes) if num_decodes else config.max_num_batched_tokens
        )
        # One tenant's single streams all go first. Otherwise decoding leaves prefill half of a full step.
        are_single_streams = len(self.tenants.by_name) == 1 and num_decodable == len(decodable)
        num_kept = num_decodes
        if not are_single_streams or num_decodes >= config.max_num_batched_tokens:
            num_kept = min(num_decodes, (config.max_num_batched_tokens + self._step % 2) // 2)
        # If a step has but one row, decoding and prefill take turns at it.
        max_slots = config.max_num_seqs - min(num_decodes, self._step % 2)
        max_tokens = min(max_tokens, config.max_num_batched_tokens - num_kept)

        plan = PrefillPlan(
            self._step, self.tenants, self._admission, self._kv_cache, self.stats, config.plain_prefill_depth
        )
        plan.fill(max_tokens, max_slots, include_background=False)
        if any(tenant.background_demand for tenant in self.tenants.by_name.values()):
            num_foreground = sum(
                len(sequences)
                for attempt, sequences in decodable.items()
                if not self.tenants.of(attempt).gives_way(attempt)
            )
            max_tokens = min(max_tokens, config.max_num_batched_tokens - num_foreground)
            max_slots = min(max_slots, config.max_num_seqs - num_foreground)
            plan.fill(max_tokens, max_slots, include_background=True)
        plan.finish()
        return plan

    def _decode_chunk(self, sequence: Sequence) -> ScheduledChunk:
        end = sequence.num_computed_tokens = sequence.num_tokens
        if end % BLOCK_SIZE == 0:
            self._kv_cache.cache_full_blocks(sequence, end - 1)
        return ScheduledChunk(sequence, end - 1, end, 1)

    def _add_draft_tokens(self, chunks: list[ScheduledChunk], extra_logits_left: int) -> None:
        """Only in rows and blocks that nothing else wants, so a busy worker does not speculate."""
        config = self.config
        max_rows = min(config.max_speculative_batch_tokens, config.max_num_batched_tokens, extra_logits_left)
        if len(chunks) >= max_rows:
            return
        spare_rows = max_rows - sum(chunk.end - chunk.start for chunk in chunks)
        for index, chunk in enumerate(chunks):
            sequence = chunk.sequence
            if spare_rows <= 0:
                return
            if sequence.num_uncomputed_tokens or sequence.has_pending_token or not sequence.can_speculate:
                continue
            room = self._kv_cache.max_draft_tokens(sequence, chunk.end, self.tenants.num_running)
            tokens_after_next = sequence.max_tokens - len(sequence.output_ids) - 1
            max_drafts = min(config.num_speculative_tokens, spare_rows, room, tokens_after_next)
            if drafts := _propose(sequence, max_drafts):
                self._kv_cache.extend(sequence, self._tenant_of(sequence), chunk.end + len(drafts))
                if self.side_cache:
                    self.side_cache.plan_draft_tokens(sequence, chunk.end, chunk.end + len(drafts))
                chunks[index] = chunk._replace(draft_tokens=tuple(drafts))
                spare_rows -= len(drafts)


def _propose(sequence: Sequence, max_drafts: int) -> list[int]:
    recent_tokens = sequence.last_tokens(ngram_proposer.MAX_LOOKUP_TOKENS)
    return ngram_proposer.propose(recent_tokens, max_drafts, sequence.draft_backoff)
