"""Decides what each step computes: continuous batching with chunked prefill, over a paged prefix cache."""

import heapq
import sys
from bisect import insort
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from gpu_workers.engine import ngram_proposer
from gpu_workers.engine.sequence import SchedulingKey, Sequence
from gpu_workers.kv_cache.block_pool import BlockPool
from gpu_workers.kv_cache.spec import BLOCK_SIZE, blocks_for
from tokenline.errors import ContextLengthExceeded

# The most logit rows that prompt logprobs and draft verification may add to a step. It bounds their memory.
MAX_EXTRA_LOGITS = 128


@dataclass(frozen=True)
class SchedulerConfig:
    num_blocks: int
    max_model_len: int
    max_num_batched_tokens: int
    max_num_seqs: int
    # Prompt tokens in a step that also decodes; or one for each decoding sequence, if that is more.
    max_prefill_tokens: int = sys.maxsize
    # The most draft tokens for one sequence, and the number of tokens up to which drafts may fill a step.
    num_speculative_tokens: int = 0
    max_speculative_batch_tokens: int = 0

    @property
    def max_num_logits(self) -> int:
        return min(self.max_num_batched_tokens, self.max_num_seqs + MAX_EXTRA_LOGITS)

    @property
    def max_sequence_tokens(self) -> int:
        return min(self.max_model_len, self.num_blocks * BLOCK_SIZE)


class ScheduledChunk(NamedTuple):
    """Positions `start` to `end` of a sequence. The last `num_logits` give logits, as each draft does."""

    sequence: Sequence
    start: int
    end: int
    num_logits: int
    draft_tokens: tuple[int, ...] = ()


class SchedulerOutput(NamedTuple):
    chunks: list[ScheduledChunk]
    # Source and target of each block to copy, in order, before the model runs.
    blocks_to_copy: list[tuple[int, int]]


@dataclass
class SchedulerStats:
    preemptions: int = 0
    # Tokens of admitted sequences, and how many of those the prefix cache had.
    admitted_tokens: int = 0
    cached_tokens: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0


class Scheduler:
    """Each scheduled step must be run before the next is scheduled: blocks are cached as soon as planned."""

    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        self.block_pool = BlockPool(config.num_blocks)
        self.stats = SchedulerStats()
        # In order of scheduling key.
        self.running: list[Sequence] = []
        self._waiting: dict[SchedulingKey, Sequence] = {}
        # A removed sequence's key stays in the heap until it comes to the top.
        self._waiting_heap: list[SchedulingKey] = []
        self._arrivals = count()
        self._blocks_to_copy: list[tuple[int, int]] = []
        self._extra_logits_left = 0

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    def add(self, sequence: Sequence, priority: int = 0) -> None:
        length, limit = sequence.num_prompt_tokens + sequence.max_tokens, self.config.max_sequence_tokens
        if length > limit:
            raise ContextLengthExceeded(f"The request needs {length} tokens, and its worker holds {limit}.")
        sequence.scheduling_key = SchedulingKey(priority, next(self._arrivals))
        self._enqueue(sequence)

    def remove(self, sequence: Sequence) -> None:
        was_waiting = self._waiting.pop(sequence.scheduling_key, None) is not None
        if not was_waiting and sequence.block_table:
            self._free(sequence)

    def fork(self, parent: Sequence) -> Sequence:
        """A clone that shares the parent's full blocks and copies its last, or waits if there is no room."""
        child = parent.clone()
        child.scheduling_key = parent.scheduling_key._replace(fork=next(self._arrivals))
        has_room = self.block_pool.num_free_blocks > 0 and len(self.running) < self.config.max_num_seqs
        if not (parent.block_table and has_room):
            self._enqueue(child)
            return child
        num_full_blocks, partial_tokens = divmod(parent.num_computed_tokens, BLOCK_SIZE)
        child.num_computed_tokens = parent.num_computed_tokens
        child.block_table = parent.block_table[:num_full_blocks]
        for block in child.block_table:
            self.block_pool.add_reference(block)
        if partial_tokens:
            child.block_table.append(self.block_pool.allocate())
            self._blocks_to_copy.append((parent.block_table[num_full_blocks], child.block_table[-1]))
        self._start_running(child)
        return child

    def schedule(self) -> SchedulerOutput:
        """One token for every decoding sequence, then prefill with what is left, then draft tokens."""
        self._preempt_for_priority()
        self._extra_logits_left = MAX_EXTRA_LOGITS
        decodes, prefilling = self._schedule_decodes()
        token_budget = self.config.max_num_batched_tokens - len(decodes)
        if decodes:
            token_budget = min(token_budget, max(self.config.max_prefill_tokens, len(decodes)))
        chunks = decodes + self._schedule_prefills(prefilling, token_budget)
        if not chunks:
            return SchedulerOutput([], [])
        if self.config.num_speculative_tokens:
            self._add_draft_tokens(chunks)
        blocks_to_copy, self._blocks_to_copy = self._blocks_to_copy, []
        return SchedulerOutput(chunks, blocks_to_copy)

    def accept_draft_tokens(self, chunk: ScheduledChunk, num_accepted: int) -> None:
        """Keeps the keys and values of the accepted drafts, which the sequence must already have."""
        sequence, num_drafts = chunk.sequence, len(chunk.draft_tokens)
        sequence.num_computed_tokens = len(sequence.token_ids) - 1
        sequence.draft_backoff = ngram_proposer.next_backoff(sequence.draft_backoff, num_drafts, num_accepted)
        self.stats.draft_tokens += num_drafts
        self.stats.accepted_draft_tokens += num_accepted
        self._cache_full_blocks(sequence, chunk.end)

    # The three parts of a step

    def _schedule_decodes(self) -> tuple[list[ScheduledChunk], list[Sequence]]:
        """Also returns the running sequences that are still in prefill."""
        decodes: list[ScheduledChunk] = []
        prefilling: list[Sequence] = []
        # Pre-emption shortens the list from its far end while this walks it.
        for sequence in self.running:
            if sequence.num_uncomputed_tokens > 1:
                prefilling.append(sequence)
            elif len(decodes) < self.config.max_num_batched_tokens and self._allocate_slot(sequence):
                decodes.append(self._decode_chunk(sequence))
        return decodes, prefilling

    def _schedule_prefills(self, prefilling: list[Sequence], token_budget: int) -> list[ScheduledChunk]:
        """Takes running and waiting sequences alike in order of scheduling key."""
        chunks = []
        running = prefilling[::-1]
        while token_budget > 0:
            waiting = self._peek_waiting()
            waiting_is_next = waiting and (not running or waiting.scheduling_key < running[-1].scheduling_key)
            if waiting and waiting_is_next and self._admit(waiting):
                sequence = waiting
            elif running:
                sequence = running.pop()
            else:
                break
            chunk = self._prefill_chunk(sequence, min(token_budget, sequence.num_uncomputed_tokens))
            chunks.append(chunk)
            token_budget -= chunk.end - chunk.start
        return chunks

    def _add_draft_tokens(self, chunks: list[ScheduledChunk]) -> None:
        """Only in rows and blocks that nothing else wants, so a busy worker does not speculate."""
        config = self.config
        max_rows = min(
            config.max_speculative_batch_tokens, config.max_num_batched_tokens, self._extra_logits_left
        )
        spare_rows = max_rows - sum(chunk.end - chunk.start for chunk in chunks)
        for index, chunk in enumerate(chunks):
            sequence = chunk.sequence
            if spare_rows <= 0:
                return
            if sequence.num_uncomputed_tokens or not sequence.can_speculate:
                continue
            spare_blocks = max(0, self.block_pool.num_free_blocks - len(self.running))
            free_slots = (len(sequence.block_table) + spare_blocks) * BLOCK_SIZE - chunk.end
            tokens_after_next = sequence.max_tokens - sequence.num_output_tokens - 1
            max_drafts = min(config.num_speculative_tokens, spare_rows, free_slots, tokens_after_next)
            if drafts := ngram_proposer.propose(sequence.token_ids, max_drafts, sequence.draft_backoff):
                self._extend_block_table(sequence, chunk.end + len(drafts))
                chunks[index] = chunk._replace(draft_tokens=tuple(drafts))
                spare_rows -= len(drafts)

    def _decode_chunk(self, sequence: Sequence) -> ScheduledChunk:
        """A quicker `_prefill_chunk` for one token, since every decoding sequence comes here."""
        end = sequence.num_computed_tokens = len(sequence.token_ids)
        if end % BLOCK_SIZE == 0:
            self._cache_full_blocks(sequence, end - 1)
        return ScheduledChunk(sequence, end - 1, end, num_logits=1)

    def _prefill_chunk(self, sequence: Sequence, num_tokens: int) -> ScheduledChunk:
        start = sequence.num_computed_tokens
        first_logits = max(start, sequence.first_logits_position)
        end = min(start + num_tokens, first_logits + 1 + self._extra_logits_left)
        num_logits = max(0, end - first_logits)
        sequence.num_computed_tokens = end
        self._extra_logits_left -= max(0, num_logits - 1)
        # Each layer writes the whole batch's keys before any row reads them, so requests
        # that arrive together can share these blocks within this very step.
        self._cache_full_blocks(sequence, start)
        return ScheduledChunk(sequence, start, end, num_logits)

    # Blocks

    def _cache_full_blocks(self, sequence: Sequence, start: int) -> None:
        for index in range(start // BLOCK_SIZE, sequence.num_computed_tokens // BLOCK_SIZE):
            self.block_pool.cache_block(sequence.block_table[index], sequence.block_hash(index))

    def _extend_block_table(self, sequence: Sequence, num_tokens: int) -> None:
        for _ in range(len(sequence.block_table), blocks_for(num_tokens)):
            sequence.block_table.append(self.block_pool.allocate())

    def _allocate_slot(self, sequence: Sequence) -> bool:
        """Finds a slot for the newest token. False if the sequence itself had to be pre-empted."""
        if len(sequence.token_ids) > len(sequence.block_table) * BLOCK_SIZE:
            while self.block_pool.num_free_blocks == 0:
                if self._preempt_last() is sequence:
                    return False
            sequence.block_table.append(self.block_pool.allocate())
        return True

    def _free(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        # A prefix is of use only from its start, so its end is evicted first.
        self.block_pool.free(reversed(sequence.block_table))
        del sequence.block_table[:]
        sequence.num_computed_tokens = 0

    # Admission and pre-emption

    def _cached_blocks_if_admissible(self, sequence: Sequence) -> list[int] | None:
        """The cached blocks that the sequence starts with, or None if it cannot start now."""
        if len(self.running) >= self.config.max_num_seqs:
            return None
        cached = []
        # The cache has no logits, so rows that must give them are computed again.
        for index in range(sequence.first_logits_position // BLOCK_SIZE):
            block = self.block_pool.get_cached_block(sequence.block_hash(index))
            if block is None:
                break
            cached.append(block)
        needed = blocks_for(len(sequence.token_ids)) - sum(map(self.block_pool.is_referenced, cached))
        # A block for each running sequence to grow into, or the newcomer's prefill would soon be thrown away.
        return cached if needed + len(self.running) <= self.block_pool.num_free_blocks else None

    def _admit(self, sequence: Sequence) -> bool:
        cached = self._cached_blocks_if_admissible(sequence)
        if cached is None:
            return False
        for block in cached:
            self.block_pool.add_reference(block)
        sequence.block_table.extend(cached)
        sequence.num_computed_tokens = len(cached) * BLOCK_SIZE
        self.stats.cached_tokens += sequence.num_computed_tokens
        self.stats.admitted_tokens += len(sequence.token_ids)
        self._extend_block_table(sequence, len(sequence.token_ids))
        del self._waiting[sequence.scheduling_key]
        self._start_running(sequence)
        return True

    def _preempt_for_priority(self) -> None:
        """Pre-empts less urgent sequences until the first waiting one fits."""
        waiting = self._peek_waiting()
        while waiting and self.running:
            if waiting.scheduling_key.priority >= self.running[-1].scheduling_key.priority:
                return
            if self._cached_blocks_if_admissible(waiting) is not None:
                return
            self._preempt_last()

    def _preempt_last(self) -> Sequence:
        sequence = self.running[-1]
        self._free(sequence)
        self._enqueue(sequence)
        self.stats.preemptions += 1
        return sequence

    def _start_running(self, sequence: Sequence) -> None:
        insort(self.running, sequence, key=lambda running: running.scheduling_key)

    def _enqueue(self, sequence: Sequence) -> None:
        self._waiting[sequence.scheduling_key] = sequence
        heapq.heappush(self._waiting_heap, sequence.scheduling_key)

    def _peek_waiting(self) -> Sequence | None:
        while self._waiting_heap and self._waiting_heap[0] not in self._waiting:
            heapq.heappop(self._waiting_heap)
        return self._waiting[self._waiting_heap[0]] if self._waiting_heap else None
