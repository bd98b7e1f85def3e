"""Decides what each step computes: continuous batching over a paged, prefix-sharing cache."""

import heapq
import sys
from bisect import insort
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from gpu_workers.block_pool import BLOCK_TOKENS, BlockPool, blocks_for
from gpu_workers.sequence import Rank, Sequence
from gpu_workers.speculation import doubt_after, guess
from tokenline.errors import ContextLengthExceeded

# Rows of logits that one step may spend on prompts or guesses, which bounds their memory.
SCORING_ROWS = 128


class Chunk(NamedTuple):
    """Tokens `start` to `end` of one sequence. The last `outputs` of them give logits, as does each guess."""

    sequence: Sequence
    start: int
    end: int
    outputs: int
    guesses: tuple[int, ...] = ()


@dataclass(frozen=True)
class SchedulerLimits:
    blocks: int
    context: int
    step_tokens: int
    sequences: int
    # Prompt tokens beside decoding ones; or as many as those, if they are more.
    prefill_tokens: int = sys.maxsize
    # Guessed tokens for one sequence, and the rows up to which they may fill a step.
    guesses: int = 0
    spare_rows: int = 0

    @property
    def output_rows(self) -> int:
        return min(self.step_tokens, self.sequences + SCORING_ROWS)

    @property
    def longest_sequence(self) -> int:
        return min(self.context, self.blocks * BLOCK_TOKENS)


class Scheduler:
    """Every plan must be run before the next is made: blocks are shared as soon as planned."""

    def __init__(self, limits: SchedulerLimits) -> None:
        self.limits = limits
        self.pool = BlockPool(limits.blocks)
        self.running: list[Sequence] = []
        self.preemptions = 0
        self.cached_tokens = 0
        self.admitted_tokens = 0
        self.guessed_tokens = 0
        self.right_guesses = 0
        self._waiting: dict[Rank, Sequence] = {}
        # Ranks of `_waiting`. A removed sequence's rank stays until it comes to the top.
        self._queue: list[Rank] = []
        self._arrivals = count()
        self._copies: list[int] = []
        self._scoring_rows = 0

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def add(self, sequence: Sequence, priority: int = 0) -> None:
        length = sequence.prompt_length + sequence.max_tokens
        if length > self.limits.longest_sequence:
            raise ContextLengthExceeded(
                f"The request needs {length} tokens, and its worker holds {self.limits.longest_sequence}."
            )
        sequence.rank = (priority, next(self._arrivals), 0)
        self._enqueue(sequence)

    def remove(self, sequence: Sequence) -> None:
        if self._waiting.pop(sequence.rank, None) is None and sequence.blocks:
            self._stop(sequence)

    def fork(self, parent: Sequence) -> Sequence:
        """A twin that shares the parent's full blocks and copies its last, or waits if there is no room."""
        child = parent.twin()
        child.rank = (*parent.rank[:2], next(self._arrivals))
        if not parent.blocks or self.pool.free == 0 or len(self.running) >= self.limits.sequences:
            self._enqueue(child)
            return child
        child.computed, child.blocks = parent.computed, parent.blocks[: parent.computed // BLOCK_TOKENS]
        for block in child.blocks:
            self.pool.share(block)
        if parent.computed % BLOCK_TOKENS:
            child.blocks.append(self.pool.allocate())
            self._copies += [parent.blocks[len(child.blocks) - 1], child.blocks[-1]]
        insort(self.running, child, key=lambda running: running.rank)
        return child

    def take_copies(self) -> list[int]:
        """Source and target blocks in turn, to be copied in order before the next step."""
        copies, self._copies = self._copies, []
        return copies

    def plan(self) -> list[Chunk]:
        """One token for every decoding sequence, then prefill in order of rank with what is left."""
        self._make_room_for_priority()
        self._scoring_rows = SCORING_ROWS
        chunks: list[Chunk] = []
        prefilling: list[Sequence] = []
        # Pre-emption shortens the list from its far end while this walks it.
        for sequence in self.running:
            if sequence.pending > 1:
                prefilling.append(sequence)
            elif len(chunks) < self.limits.step_tokens and self._grow(sequence):
                chunks.append(self._take_last(sequence))

        budget = self.limits.step_tokens - len(chunks)
        if chunks:
            budget = min(budget, max(self.limits.prefill_tokens, len(chunks)))
        prefilling.reverse()
        while budget > 0:
            first = self._first_waiting()
            if first and (not prefilling or first.rank < prefilling[-1].rank) and self._admit(first):
                sequence = first
            elif prefilling:
                sequence = prefilling.pop()
            else:
                break
            chunks.append(self._take(sequence, min(budget, sequence.pending)))
            budget -= chunks[-1].end - chunks[-1].start
        if self.limits.guesses:
            self._add_guesses(chunks)
        return chunks

    def confirm(self, chunk: Chunk, right: int) -> None:
        """Keeps what a step computed for the guesses that the sequence has since been extended by."""
        sequence = chunk.sequence
        sequence.computed = len(sequence.tokens) - 1
        sequence.doubt = doubt_after(sequence.doubt, len(chunk.guesses), right)
        self.guessed_tokens += len(chunk.guesses)
        self.right_guesses += right
        self._publish(sequence, chunk.end)

    def _add_guesses(self, chunks: list[Chunk]) -> None:
        """Only in rows and blocks that nothing else wants, so a busy worker guesses nothing."""
        spare = min(self.limits.spare_rows, self.limits.step_tokens, self._scoring_rows)
        spare -= sum(chunk.end - chunk.start for chunk in chunks)
        for index, chunk in enumerate(chunks):
            sequence = chunk.sequence
            if spare <= 0:
                return
            if sequence.pending or not sequence.may_guess:
                continue
            blocks = len(sequence.blocks) + max(0, self.pool.free - len(self.running))
            room = min(blocks * BLOCK_TOKENS - chunk.end, sequence.max_tokens - sequence.generated - 1)
            if guesses := guess(sequence.tokens, min(self.limits.guesses, spare, room), sequence.doubt):
                for _ in range(len(sequence.blocks), blocks_for(chunk.end + len(guesses))):
                    sequence.blocks.append(self.pool.allocate())
                chunks[index] = chunk._replace(guesses=tuple(guesses))
                spare -= len(guesses)

    def _publish(self, sequence: Sequence, start: int) -> None:
        for index in range(start // BLOCK_TOKENS, sequence.computed // BLOCK_TOKENS):
            self.pool.publish(sequence.blocks[index], sequence.digest(index))

    def _take_last(self, sequence: Sequence) -> Chunk:
        """What `_take` would give for the one token that is pending. Every decoding sequence comes here."""
        end = sequence.computed = len(sequence.tokens)
        if end % BLOCK_TOKENS == 0:
            self._publish(sequence, end - 1)
        return Chunk(sequence, end - 1, end, 1)

    def _take(self, sequence: Sequence, tokens: int) -> Chunk:
        start = sequence.computed
        first_output = max(start, sequence.first_output)
        end = sequence.computed = min(start + tokens, first_output + 1 + self._scoring_rows)
        self._scoring_rows -= max(0, end - first_output - 1)
        # Each layer writes the whole batch's keys before any row reads them, so requests
        # that arrive together can share these blocks within this very step.
        self._publish(sequence, start)
        return Chunk(sequence, start, end, max(0, end - first_output))

    def _grow(self, sequence: Sequence) -> bool:
        """Finds a slot for the newest token. False if the sequence itself had to give way."""
        if len(sequence.tokens) > len(sequence.blocks) * BLOCK_TOKENS:
            while self.pool.free == 0:
                if self._preempt_last() is sequence:
                    return False
            sequence.blocks.append(self.pool.allocate())
        return True

    def _make_room_for_priority(self) -> None:
        first = self._first_waiting()
        while first and self.running and first.rank[0] < self.running[-1].rank[0]:
            if self._prefix_if_room(first) is not None:
                return
            self._preempt_last()

    def _prefix_if_room(self, sequence: Sequence) -> list[int] | None:
        """The cached blocks that the sequence starts with, or None if it cannot start now."""
        if len(self.running) >= self.limits.sequences:
            return None
        prefix = []
        # The cache has no logits, so rows that must give them are computed again.
        for index in range(sequence.first_output // BLOCK_TOKENS):
            block = self.pool.find(sequence.digest(index))
            if block is None:
                break
            prefix.append(block)
        needed = blocks_for(len(sequence.tokens)) - sum(map(self.pool.is_held, prefix))
        # Room for the others to grow, or the newcomer's prefill would soon be thrown away.
        return prefix if needed + len(self.running) <= self.pool.free else None

    def _admit(self, sequence: Sequence) -> bool:
        prefix = self._prefix_if_room(sequence)
        if prefix is None:
            return False
        for block in prefix:
            self.pool.share(block)
        sequence.blocks.extend(prefix)
        sequence.computed = len(prefix) * BLOCK_TOKENS
        self.cached_tokens += sequence.computed
        self.admitted_tokens += len(sequence.tokens)
        for _ in range(len(prefix), blocks_for(len(sequence.tokens))):
            sequence.blocks.append(self.pool.allocate())
        del self._waiting[sequence.rank]
        insort(self.running, sequence, key=lambda running: running.rank)
        return True

    def _preempt_last(self) -> Sequence:
        sequence = self.running[-1]
        self._stop(sequence)
        self._enqueue(sequence)
        self.preemptions += 1
        return sequence

    def _stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        # A prefix is of use only from its start, so its end is evicted first.
        self.pool.release(reversed(sequence.blocks))
        del sequence.blocks[:]
        sequence.computed = 0

    def _enqueue(self, sequence: Sequence) -> None:
        self._waiting[sequence.rank] = sequence
        heapq.heappush(self._queue, sequence.rank)

    def _first_waiting(self) -> Sequence | None:
        while self._queue and self._queue[0] not in self._waiting:
            heapq.heappop(self._queue)
        return self._waiting[self._queue[0]] if self._queue else None
