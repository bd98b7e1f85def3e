"""Gives sequences their blocks, from the prefix cache where it has them, and counts each tenant's.

Fair shares are in blocks alone. So a part of the side cache counts as the same share of the blocks, and a
tenant is judged by the pool of which it has more.
"""

from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

from gpu_workers.engine.config import SchedulerConfig
from gpu_workers.engine.sequence import Sequence
from gpu_workers.engine.side_cache import SideCache
from gpu_workers.engine.state_cache import StateCache
from gpu_workers.engine.tenant import Tenant
from gpu_workers.engine.window_cache import WindowCache
from gpu_workers.kv_cache.block_pool import BlockPool
from gpu_workers.kv_cache.spec import BLOCK_SIZE, blocks_for


class Room(NamedTuple):
    """An amount of each pool."""

    blocks: int
    side_units: int = 0

    def less(self, other: "Room") -> "Room":
        return Room(self.blocks - other.blocks, self.side_units - other.side_units)

    @property
    def is_any(self) -> bool:
        return self.blocks > 0 or self.side_units > 0


class KVCacheManager:
    def __init__(self, config: SchedulerConfig) -> None:
        self.pool = BlockPool(config.num_blocks)
        self.side_cache = _make_side_cache(config)
        # Source and target of each block to copy, in order, before the model next runs.
        self.blocks_to_copy: list[tuple[int, int]] = []

    # Room

    def spare_room(self, num_running: int) -> Room:
        """Less a block for each running sequence to grow into, or a newcomer would soon be pre-empted."""
        side = self.side_cache
        side_units = side.num_free - side.grows * num_running if side else 0
        return Room(self.pool.num_free_blocks - num_running, side_units)

    def as_blocks(self, room: Room) -> int:
        """The larger of its two shares."""
        if not (side := self.side_cache):
            return room.blocks
        return max(room.blocks, -(-room.side_units * self.pool.num_blocks // side.num_usable))

    @property
    def can_grow(self) -> bool:
        """Whether a running sequence can have one more block."""
        side = self.side_cache
        return self.pool.num_free_blocks > 0 and not (side and side.grows and side.num_free <= 0)

    @property
    def can_fork(self) -> bool:
        return self.pool.num_free_blocks > 0 and not (self.side_cache and self.side_cache.num_free <= 0)

    def max_draft_tokens(self, running: Sequence, end: int, num_running: int) -> int:
        """That fit after position `end`, in blocks that nothing else wants."""
        num_blocks = len(running.block_table) + max(0, self.pool.num_free_blocks - num_running)
        room, side = num_blocks * BLOCK_SIZE - end, self.side_cache
        return min(room, side.max_draft_tokens(running, end, num_running)) if side else room

    # Estimates, asked for at every step while a sequence waits. Each looks at only a few blocks, and is
    # exact unless a prefix has a gap in the cache, or was computed twice.

    def room_needed(self, waiting: Sequence) -> Room:
        """What it would take of what is free."""
        num_blocks, first = blocks_for(waiting.num_tokens), self._num_borrowable_blocks(waiting)
        num_in_use = self._count_cached_blocks(waiting, first, self.pool.is_referenced)
        if not (side := self.side_cache):
            return Room(num_blocks - num_in_use)
        num_in_use = min(num_in_use, self._count_reusable_blocks(waiting, first))
        return Room(num_blocks - num_in_use, side.num_needed(num_blocks))

    def num_uncached_tokens(self, waiting: Sequence) -> int:
        num_blocks = self._count_reusable_blocks(waiting, self._num_borrowable_blocks(waiting))
        return waiting.num_tokens - num_blocks * BLOCK_SIZE

    def num_blocks_freed_by(self, running: Sequence) -> int:
        """In the pool where that is more."""
        return max(self._count_unshared_blocks(running), running.num_side_blocks)

    def room_made_by(self, running: Sequence, with_shared: bool) -> Room:
        """What freeing it would add to the spare room; or could, if those that share with it went too."""
        num_blocks = len(running.block_table) if with_shared else self._count_unshared_blocks(running)
        if not (side := self.side_cache):
            return Room(num_blocks + 1)
        num_units = side.num_held(running) if with_shared else side.num_freed_by(running)
        return Room(num_blocks + 1, num_units + side.grows)

    # Changes

    def allocate(self, sequence: Sequence, tenant: Tenant) -> bool:
        """Gives a waiting sequence blocks for all of its tokens. False if too few are free."""
        num_blocks, side = blocks_for(sequence.num_tokens), self.side_cache
        num_borrowed = self._num_borrowable_blocks(sequence)
        cached = self._cached_blocks(sequence, first=num_borrowed)
        reused = self._up_to_resume_point(sequence, num_borrowed, cached)
        num_in_use = num_borrowed + sum(map(self.pool.is_referenced, reused))
        if num_blocks - num_in_use > self.pool.num_free_blocks or (
            side and side.num_needed(num_blocks) > side.num_free
        ):
            return False
        if num_borrowed:
            _borrow_prompt_blocks(sequence)
        tenant.num_kv_blocks += self.pool.add_references(reused)
        sequence.block_table.extend(reused)
        sequence.num_computed_tokens = len(sequence.block_table) * BLOCK_SIZE
        if side:
            side.resume(sequence)
            if len(cached) > len(reused):
                side.note_cached_prefix(sequence, num_borrowed + len(cached))
        self.extend(sequence, tenant, sequence.num_tokens)
        return True

    def extend(self, sequence: Sequence, tenant: Tenant, num_tokens: int) -> None:
        self._add_blocks(sequence, tenant, num_tokens)
        if self.side_cache:
            self.side_cache.extend(sequence)
            self._count_side_blocks(self.side_cache, sequence, tenant)

    def skip_cached_blocks(self, sequence: Sequence, tenant: Tenant) -> int:
        """In prefill: takes over blocks that others have computed meanwhile. Returns the tokens saved."""
        first = sequence.num_computed_tokens // BLOCK_SIZE
        if side := self.side_cache:
            # Or each step would go through all of its cached blocks, while none is a resume point.
            num_cached = self._count_cached_blocks(sequence, first, lambda block: True)
            resume_point = side.find_resume_point(sequence, first, num_cached)
            if resume_point < num_cached:
                side.note_cached_prefix(sequence, num_cached)
            if resume_point == first:
                return 0
        reused = self._up_to_resume_point(sequence, first, self._cached_blocks(sequence, first))
        if not reused:
            return 0
        tenant.num_kv_blocks += self.pool.add_references(reused)
        tenant.num_kv_blocks -= self.pool.free(sequence.block_table[first : first + len(reused)])
        for index, block in enumerate(reused, start=first):
            sequence.block_table[index] = block
        num_saved = (first + len(reused)) * BLOCK_SIZE - sequence.num_computed_tokens
        sequence.num_computed_tokens += num_saved
        if self.side_cache:
            self.side_cache.resume(sequence)
        return num_saved

    def plan_side_cache(self, sequence: Sequence, tenant: Tenant, start: int, end: int) -> None:
        """For a chunk of the finished plan."""
        assert self.side_cache
        self.side_cache.plan_chunk(sequence, start, end)
        self._count_side_blocks(self.side_cache, sequence, tenant)

    def cache_full_blocks(self, sequence: Sequence, start: int) -> None:
        """Those that it has filled since position `start`."""
        num_blocks = min(sequence.num_computed_tokens // BLOCK_SIZE, sequence.num_hashable_blocks)
        for index in range(start // BLOCK_SIZE, num_blocks):
            self.pool.cache_block(sequence.block_table[index], sequence.block_hash(index))

    def lend_prompt_blocks(self, sequence: Sequence) -> None:
        """After its prefill: hands the prompt's blocks to the prompt, unless that has some already."""
        prompt = sequence.prompt
        # The block with the last token is left out, since each sequence computes that token's logits.
        num_blocks = (prompt.num_tokens - 1) // BLOCK_SIZE
        if num_blocks and not prompt.blocks:
            prompt.blocks = sequence.block_table[:num_blocks]
            prompt.num_borrowers = 1
            sequence.num_borrowed_blocks = num_blocks

    def fork(self, parent: Sequence, child: Sequence, tenant: Tenant) -> None:
        """Shares the parent's full blocks, and copies its last."""
        num_full_blocks, partial_tokens = divmod(parent.num_computed_tokens, BLOCK_SIZE)
        if parent.num_borrowed_blocks:
            _borrow_prompt_blocks(child)
        shared = parent.block_table[parent.num_borrowed_blocks : num_full_blocks]
        self.pool.add_references(shared)
        child.block_table.extend(shared)
        child.num_computed_tokens = parent.num_computed_tokens
        if partial_tokens:
            self._add_blocks(child, tenant, child.num_computed_tokens)
            self.blocks_to_copy.append((parent.block_table[num_full_blocks], child.block_table[-1]))
        if self.side_cache:
            self.side_cache.fork(parent, child)
            self._count_side_blocks(self.side_cache, child, tenant)

    def free(self, sequence: Sequence, tenant: Tenant) -> None:
        # A prefix is of use only from its start, so its end is evicted first.
        tenant.num_kv_blocks -= self.pool.free(reversed(sequence.block_table[sequence.num_borrowed_blocks :]))
        if sequence.num_borrowed_blocks:
            prompt = sequence.prompt
            prompt.num_borrowers -= 1
            if not prompt.num_borrowers:
                tenant.num_kv_blocks -= self.pool.free(reversed(prompt.blocks))
                del prompt.blocks[:]
        del sequence.block_table[:]
        if self.side_cache:
            self.side_cache.free(sequence)
            tenant.num_side_blocks -= sequence.num_side_blocks
        sequence.num_borrowed_blocks = sequence.num_side_blocks = sequence.num_computed_tokens = 0

    def _add_blocks(self, sequence: Sequence, tenant: Tenant, num_tokens: int) -> None:
        for _ in range(len(sequence.block_table), blocks_for(num_tokens)):
            sequence.block_table.append(self.pool.allocate())
            tenant.num_kv_blocks += 1

    def _count_side_blocks(self, side: SideCache, sequence: Sequence, tenant: Tenant) -> None:
        num_blocks = self.as_blocks(Room(0, side.num_held(sequence)))
        tenant.num_side_blocks += num_blocks - sequence.num_side_blocks
        sequence.num_side_blocks = num_blocks

    def _count_unshared_blocks(self, running: Sequence) -> int:
        table = running.block_table
        first_own = running.num_borrowed_blocks if running.prompt.num_borrowers > 1 else 0
        first_unshared = bisect_left(table, True, first_own, key=lambda block: not self.pool.is_shared(block))
        return len(table) - first_unshared

    def _num_borrowable_blocks(self, sequence: Sequence) -> int:
        num_blocks, side = len(sequence.prompt.blocks), self.side_cache
        if not 0 < num_blocks <= _num_reusable_blocks(sequence):
            return 0
        return num_blocks if side is None or side.can_resume(sequence, num_blocks) else 0

    def _up_to_resume_point(self, sequence: Sequence, first: int, cached: list[int]) -> list[int]:
        """`cached` are its blocks from `first` on."""
        if not (self.side_cache and cached):
            return cached
        return cached[: self.side_cache.find_resume_point(sequence, first, first + len(cached)) - first]

    def _count_reusable_blocks(self, sequence: Sequence, first: int) -> int:
        num_cached, side = self._count_cached_blocks(sequence, first, lambda block: True), self.side_cache
        return side.find_resume_point(sequence, first, num_cached) if side else num_cached

    def _cached_blocks(self, sequence: Sequence, first: int) -> list[int]:
        """From block `first` up to the first that the cache lacks."""
        cached = []
        for index in range(first, _num_reusable_blocks(sequence)):
            block = self.pool.get_cached_block(sequence.block_hash(index))
            if block is None:
                break
            cached.append(block)
        return cached

    def _count_cached_blocks(self, sequence: Sequence, first: int, counts: Callable[[int], bool]) -> int:
        """It has those before `first`."""

        def is_missing(index: int) -> bool:
            block = self.pool.get_cached_block(sequence.block_hash(index))
            return block is None or not counts(block)

        # Strides double, so that a prompt is hashed little further than the cache has it.
        low, end, stride = first, max(first, _num_reusable_blocks(sequence)), 1
        while low + stride <= end and not is_missing(low + stride - 1):
            low += stride
            stride *= 2
        return bisect_left(range(end), True, low, min(end, low + stride - 1), key=is_missing)


def _num_reusable_blocks(sequence: Sequence) -> int:
    """The cache has no logits, so rows that must give them are computed again."""
    return sequence.first_logits_position // BLOCK_SIZE


def _make_side_cache(config: SchedulerConfig) -> SideCache | None:
    if config.num_window_blocks:
        return WindowCache(config)
    return StateCache(config) if config.num_state_slots else None


def _borrow_prompt_blocks(sequence: Sequence) -> None:
    sequence.block_table.extend(sequence.prompt.blocks)
    sequence.num_borrowed_blocks = len(sequence.prompt.blocks)
    sequence.prompt.num_borrowers += 1
