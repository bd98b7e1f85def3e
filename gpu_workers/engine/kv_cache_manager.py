"""Gives sequences their blocks, from the prefix cache where it has them, and counts each tenant's."""

from bisect import bisect_left
from collections.abc import Callable

from gpu_workers.engine.sequence import Sequence
from gpu_workers.engine.tenant import Tenant
from gpu_workers.kv_cache.block_pool import BlockPool
from gpu_workers.kv_cache.spec import BLOCK_SIZE, blocks_for


class KVCacheManager:
    def __init__(self, num_blocks: int) -> None:
        self.pool = BlockPool(num_blocks)
        # Source and target of each block to copy, in order, before the model next runs.
        self.blocks_to_copy: list[tuple[int, int]] = []

    # Estimates, asked for at every step while a sequence waits. Each looks at only a few blocks, and is
    # exact unless a prefix has a gap in the cache, or was computed twice.

    def num_blocks_needed(self, waiting: Sequence) -> int:
        """Free blocks that it would take."""
        return blocks_for(waiting.num_tokens) - self._count_cached_blocks(waiting, self.pool.is_referenced)

    def num_uncached_tokens(self, waiting: Sequence) -> int:
        return waiting.num_tokens - self._count_cached_blocks(waiting, lambda block: True) * BLOCK_SIZE

    def num_blocks_freed_by(self, running: Sequence) -> int:
        """Those that nothing else holds."""
        table = running.block_table
        first_own = running.num_borrowed_blocks if running.prompt.num_borrowers > 1 else 0
        first_unshared = bisect_left(table, True, first_own, key=lambda block: not self.pool.is_shared(block))
        return len(table) - first_unshared

    # Changes

    def allocate(self, sequence: Sequence, tenant: Tenant) -> bool:
        """Gives a waiting sequence blocks for all of its tokens. False if too few are free."""
        num_borrowed = _num_borrowable_blocks(sequence)
        cached = self._cached_blocks(sequence, first=num_borrowed)
        num_in_use = num_borrowed + sum(map(self.pool.is_referenced, cached))
        num_needed = blocks_for(sequence.num_tokens) - num_in_use
        if num_needed > self.pool.num_free_blocks:
            return False
        if num_borrowed:
            _borrow_prompt_blocks(sequence)
        tenant.num_blocks += self.pool.add_references(cached)
        sequence.block_table.extend(cached)
        sequence.num_computed_tokens = len(sequence.block_table) * BLOCK_SIZE
        self.extend(sequence, tenant, sequence.num_tokens)
        return True

    def extend(self, sequence: Sequence, tenant: Tenant, num_tokens: int) -> None:
        for _ in range(len(sequence.block_table), blocks_for(num_tokens)):
            sequence.block_table.append(self.pool.allocate())
            tenant.num_blocks += 1

    def skip_cached_blocks(self, sequence: Sequence, tenant: Tenant) -> int:
        """In prefill: takes over blocks that others have computed meanwhile. Returns the tokens saved."""
        first = sequence.num_computed_tokens // BLOCK_SIZE
        cached = self._cached_blocks(sequence, first)
        if not cached:
            return 0
        tenant.num_blocks += self.pool.add_references(cached)
        tenant.num_blocks -= self.pool.free(sequence.block_table[first : first + len(cached)])
        for index, block in enumerate(cached, start=first):
            sequence.block_table[index] = block
        num_saved = (first + len(cached)) * BLOCK_SIZE - sequence.num_computed_tokens
        sequence.num_computed_tokens += num_saved
        return num_saved

    def cache_full_blocks(self, sequence: Sequence, start: int) -> None:
        """Those that it has filled since position `start`."""
        for index in range(start // BLOCK_SIZE, sequence.num_computed_tokens // BLOCK_SIZE):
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
        """Shares the parent's full blocks, and copies its last. Needs one free block."""
        num_full_blocks, partial_tokens = divmod(parent.num_computed_tokens, BLOCK_SIZE)
        if parent.num_borrowed_blocks:
            _borrow_prompt_blocks(child)
        shared = parent.block_table[parent.num_borrowed_blocks : num_full_blocks]
        self.pool.add_references(shared)
        child.block_table.extend(shared)
        child.num_computed_tokens = parent.num_computed_tokens
        if partial_tokens:
            self.extend(child, tenant, child.num_computed_tokens)
            self.blocks_to_copy.append((parent.block_table[num_full_blocks], child.block_table[-1]))

    def free(self, sequence: Sequence, tenant: Tenant) -> None:
        # A prefix is of use only from its start, so its end is evicted first.
        tenant.num_blocks -= self.pool.free(reversed(sequence.block_table[sequence.num_borrowed_blocks :]))
        if sequence.num_borrowed_blocks:
            prompt = sequence.prompt
            prompt.num_borrowers -= 1
            if not prompt.num_borrowers:
                tenant.num_blocks -= self.pool.free(reversed(prompt.blocks))
                del prompt.blocks[:]
        del sequence.block_table[:]
        sequence.num_borrowed_blocks = sequence.num_computed_tokens = 0

    def _cached_blocks(self, sequence: Sequence, first: int) -> list[int]:
        """From block `first` up to the first that the cache lacks."""
        cached = []
        for index in range(first, _num_reusable_blocks(sequence)):
            block = self.pool.get_cached_block(sequence.block_hash(index))
            if block is None:
                break
            cached.append(block)
        return cached

    def _count_cached_blocks(self, sequence: Sequence, counts: Callable[[int], bool]) -> int:
        def is_missing(index: int) -> bool:
            block = self.pool.get_cached_block(sequence.block_hash(index))
            return block is None or not counts(block)

        # Strides double, so that a prompt is hashed little further than the cache has it.
        low, end, stride = _num_borrowable_blocks(sequence), _num_reusable_blocks(sequence), 1
        while low + stride <= end and not is_missing(low + stride - 1):
            low += stride
            stride *= 2
        return bisect_left(range(end), True, low, min(end, low + stride - 1), key=is_missing)


def _num_reusable_blocks(sequence: Sequence) -> int:
    """The cache has no logits, so rows that must give them are computed again."""
    return sequence.first_logits_position // BLOCK_SIZE


def _num_borrowable_blocks(sequence: Sequence) -> int:
    num_blocks = len(sequence.prompt.blocks)
    return num_blocks if num_blocks <= _num_reusable_blocks(sequence) else 0


def _borrow_prompt_blocks(sequence: Sequence) -> None:
    sequence.block_table.extend(sequence.prompt.blocks)
    sequence.num_borrowed_blocks = len(sequence.prompt.blocks)
    sequence.prompt.num_borrowers += 1
