"""The blocks of layers with a sliding window. A sequence holds only those that it can still see."""

from array import array
from collections import Counter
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
    # In prefill, the most that it can hold at once. 0 once it decodes.
    num_reserved: int

    @property
    def held(self) -> "array[int]":
        return self.table[self.first_held :]


class WindowCache(SideCache):
    """A sequence in prefill reserves all that it may need. One that decodes takes a block at a time."""

    grows = True

    def __init__(self, config: SchedulerConfig) -> None:
        super().__init__(min(config.num_window_blocks, config.num_blocks))
        self._sliding_window = config.sliding_window
        self._max_prefill_blocks = config.max_window_blocks
        self._windows: dict[Sequence, _Window] = {}
        self._num_reserved = 0
        # How many decoding sequences hold each block.
        self._decode_refs: Counter[int] = Counter()
        self._copies = array("i")

    def _last_missing_block(self, sequence: Sequence, num_blocks: int) -> int | None:
        for index in reversed(range(self._first_visible(num_blocks * BLOCK_SIZE), num_blocks)):
            if self.pool.get_cached_block(sequence.block_hash(index)) is None:
                return index
        return None

    @property
    def num_free(self) -> int:
        return self.num_usable - self._num_reserved - len(self._decode_refs)

    def num_needed(self, num_blocks: int) -> int:
        return min(num_blocks, self._max_prefill_blocks)

    def num_held(self, sequence: Sequence) -> int:
        window = self._windows[sequence]
        return window.num_reserved or len(window.table) - window.first_held

    def num_freed_by(self, sequence: Sequence) -> int:
        window = self._windows[sequence]
        return window.num_reserved or sum(self._decode_refs[block] == 1 for block in window.held)

    def max_draft_tokens(self, sequence: Sequence, end: int, num_running: int) -> int:
        return (len(sequence.block_table) + max(0, self.num_free - num_running)) * BLOCK_SIZE - end

    def resume(self, sequence: Sequence) -> None:
        num_blocks = sequence.num_computed_tokens // BLOCK_SIZE
        first = self._first_visible(sequence.num_computed_tokens)
        hashes = map(sequence.block_hash, range(first, num_blocks))
        cached = [block for block in map(self.pool.get_cached_block, hashes) if block is not None]
        self.pool.add_references(cached)
        self.free(sequence)
        table = array("i", [0]) * first + array("i", cached)
        num_reserved = self.num_needed(blocks_for(sequence.num_tokens))
        self._windows[sequence] = _Window(table, first, num_blocks, num_reserved)
        self._num_reserved += num_reserved

    def note_cached_prefix(self, sequence: Sequence, num_blocks: int) -> None:
        """Computing them again makes it one."""

    def extend(self, sequence: Sequence) -> None:
        window = self._windows[sequence]
        if not window.num_reserved:
            self._allocate_up_to(window, len(sequence.block_table))

    def fork(self, parent: Sequence, child: Sequence) -> None:
        num_full_blocks, partial_tokens = divmod(parent.num_computed_tokens, BLOCK_SIZE)
        source, first = self._windows[parent], self._first_visible(parent.num_computed_tokens)
        self._windows[child] = window = _Window(source.table[:num_full_blocks], first, num_full_blocks, 0)
        self.pool.add_references(window.held)
        self._decode_refs.update(window.held)
        if partial_tokens:
            self._allocate_up_to(window, num_full_blocks + 1)
            self._copies.extend((source.table[num_full_blocks], window.table[-1]))

    def free(self, sequence: Sequence) -> None:
        if window := self._windows.pop(sequence, None):
            self._give_back(window, window.held[::-1])
            self._num_reserved -= window.num_reserved

    def begin_step(self) -> None:
        """Nothing is left over from the last one."""

    def plan_chunk(self, sequence: Sequence, start: int, end: int) -> None:
        window = self._windows[sequence]
        # Draft tokens may have filled some since the last chunk.
        self._cache_full_blocks(sequence, window, start)
        first = self._first_visible(start)
        self._give_back(window, window.table[window.first_held : first])
        window.first_held = first
        if window.num_reserved and end >= sequence.num_tokens - 1:
            self._num_reserved -= window.num_reserved
            window.num_reserved = 0
            self._decode_refs.update(window.held)
        self._allocate_up_to(window, blocks_for(end) if window.num_reserved else len(sequence.block_table))
        self._cache_full_blocks(sequence, window, end)

    def plan_draft_tokens(self, sequence: Sequence, start: int, end: int) -> None:
        """`extend` has given it their blocks."""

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

    def _allocate_up_to(self, window: _Window, num_blocks: int) -> None:
        for _ in range(len(window.table), num_blocks):
            window.table.append(self.pool.allocate())
            if not window.num_reserved:
                self._decode_refs[window.table[-1]] += 1

    def _give_back(self, window: _Window, blocks: "array[int]") -> None:
        self.pool.free(blocks)
        if window.num_reserved:
            return
        for block in blocks:
            self._decode_refs[block] -= 1
            if not self._decode_refs[block]:
                del self._decode_refs[block]

    def _cache_full_blocks(self, sequence: Sequence, window: _Window, num_tokens: int) -> None:
        while window.first_uncached < min(num_tokens // BLOCK_SIZE, sequence.num_hashable_blocks):
            self.pool.cache_block(
                window.table[window.first_uncached], sequence.block_hash(window.first_uncached)
            )
            window.first_uncached += 1
