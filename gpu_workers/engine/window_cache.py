"""The blocks of layers with a sliding window. A sequence holds only those that it can still see."""

from array import array
from dataclasses import dataclass
from itertools import pairwise, repeat

from gpu_workers.batch import Batch
from gpu_workers.engine.config import SchedulerConfig
from gpu_workers.engine.sequence import Sequence
from gpu_workers.engine.side_cache import SideCache
from gpu_workers.kv_cache.spec import BLOCK_SIZE, blocks_for, first_visible_block


@dataclass
class _Window:
    # Indexed as the sequence's block table. It holds those from `first_held` on.
    table: "array[int]"
    first_held: int
    # The first that is not yet in the prefix cache.
    first_uncached: int
    # The most that it can hold at once, however long it gets.
    max_blocks: int
    num_reserved: int = 0


class WindowCache(SideCache):
    """A block that sequences share is reserved by each, since their windows move apart."""

    grows = True

    def __init__(self, config: SchedulerConfig) -> None:
        super().__init__(min(config.num_window_blocks, config.num_blocks))
        self._sliding_window = config.sliding_window
        self._max_prefill_blocks = config.max_window_blocks(config.max_num_batched_tokens)
        self._max_decode_blocks = min(
            self._max_prefill_blocks, config.max_window_blocks(1 + config.num_speculative_tokens)
        )
        self._windows: dict[Sequence, _Window] = {}
        self._num_reserved = 0
        self._copies = array("i")

    def _last_missing_block(self, sequence: Sequence, num_blocks: int) -> int | None:
        for index in reversed(range(self._first_visible(num_blocks * BLOCK_SIZE), num_blocks)):
            if self.pool.get_cached_block(sequence.block_hash(index)) is None:
                return index
        return None

    @property
    def num_free(self) -> int:
        return self.pool.num_blocks - self._num_reserved

    def num_needed(self, num_blocks: int) -> int:
        return min(num_blocks, self._max_prefill_blocks)

    def num_reserved(self, sequence: Sequence, num_blocks: int) -> int:
        return min(num_blocks, self._windows[sequence].max_blocks)

    def max_draft_tokens(self, sequence: Sequence, end: int, num_running: int) -> int:
        num_blocks = len(sequence.block_table) + max(0, self.num_free - num_running)
        is_reserved = self._windows[sequence].max_blocks <= num_blocks
        return self._max_prefill_blocks * BLOCK_SIZE if is_reserved else num_blocks * BLOCK_SIZE - end

    def resume(self, sequence: Sequence) -> None:
        num_blocks = sequence.num_computed_tokens // BLOCK_SIZE
        first = self._first_visible(sequence.num_computed_tokens)
        hashes = map(sequence.block_hash, range(first, num_blocks))
        cached = [block for block in map(self.pool.get_cached_block, hashes) if block is not None]
        self.pool.add_references(cached)
        self.free(sequence)
        table = array("i", [0]) * first + array("i", cached)
        self._windows[sequence] = _Window(table, first, num_blocks, self._max_prefill_blocks)
        self.extend(sequence)

    def note_cached_prefix(self, sequence: Sequence, num_blocks: int) -> None:
        """Computing them again makes it one."""

    def extend(self, sequence: Sequence) -> None:
        window = self._windows[sequence]
        num_reserved = min(len(sequence.block_table), window.max_blocks)
        self._num_reserved += num_reserved - window.num_reserved
        window.num_reserved = num_reserved

    def fork(self, parent: Sequence, child: Sequence) -> None:
        num_full_blocks, partial_tokens = divmod(parent.num_computed_tokens, BLOCK_SIZE)
        source, first = self._windows[parent], self._first_visible(parent.num_computed_tokens)
        table = source.table[:num_full_blocks]
        self.pool.add_references(table[first:])
        if partial_tokens:
            table.append(self.pool.allocate())
            self._copies.extend((source.table[num_full_blocks], table[-1]))
        self._windows[child] = _Window(table, first, num_full_blocks, self._max_decode_blocks)
        self.extend(child)

    def free(self, sequence: Sequence) -> None:
        if window := self._windows.pop(sequence, None):
            self.pool.free(reversed(window.table[window.first_held :]))
            self._num_reserved -= window.num_reserved

    def begin_step(self) -> None:
        """Nothing is left over from the last one."""

    def plan_chunk(self, sequence: Sequence, start: int, end: int) -> None:
        window = self._windows[sequence]
        # Draft tokens may have filled some since the last chunk.
        self._cache_full_blocks(sequence, window, start)
        first = self._first_visible(start)
        self.pool.free(window.table[window.first_held : first])
        window.first_held = first
        self._allocate_up_to(window, end)
        self._cache_full_blocks(sequence, window, end)
        if start == sequence.num_tokens - 1 and window.max_blocks != self._max_decode_blocks:
            window.max_blocks = self._max_decode_blocks
            self.extend(sequence)

    def plan_draft_tokens(self, sequence: Sequence, start: int, end: int) -> None:
        self._allocate_up_to(self._windows[sequence], end)

    def add_to_batch(self, batch: Batch, sequences: list[Sequence]) -> None:
        bounds = pairwise([*batch.block_table_starts, len(batch.block_tables)])
        for sequence, (start, end) in zip(sequences, bounds, strict=True):
            batch.window_tables.extend(self._windows[sequence].table[: end - start])
            batch.window_tables.extend(repeat(0, end - len(batch.window_tables)))
        batch.window_copies, self._copies = self._copies, array("i")

    def accept_draft_tokens(self, sequence: Sequence) -> None:
        """The slots of rejected drafts are written again."""

    def _first_visible(self, position: int) -> int:
        return first_visible_block(position, self._sliding_window)

    def _allocate_up_to(self, window: _Window, num_tokens: int) -> None:
        for _ in range(len(window.table), blocks_for(num_tokens)):
            window.table.append(self.pool.allocate())

    def _cache_full_blocks(self, sequence: Sequence, window: _Window, num_tokens: int) -> None:
        while window.first_uncached < num_tokens // BLOCK_SIZE:
            self.pool.cache_block(
                window.table[window.first_uncached], sequence.block_hash(window.first_uncached)
            )
            window.first_uncached += 1
