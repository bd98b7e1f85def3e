"""Reference counts for the KV cache's blocks, and the prefix cache that finds a block by its hash."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from gpu_workers.kv_cache.spec import BLOCK_SIZE

# Blocks and their hashes.
CachedBlocks = list[tuple[int, bytes]]


class AdoptedBlocks(NamedTuple):
    """What a dead worker left in each pool."""

    blocks: CachedBlocks
    side_units: CachedBlocks


class BlockPool:
    """A freed block stays in the prefix cache until its space is needed."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        # Grows as blocks are first used.
        self._ref_counts: list[int] = []
        # Free blocks: those with no cached content, and those with, oldest first.
        self._empty: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}
        self._newly_cached: dict[int, bytes] = {}

    def adopt(self, cached: CachedBlocks) -> None:
        """Starts an unused pool with these in its prefix cache. They are evicted in this order."""
        for block, block_hash in cached:
            if self._block_by_hash.setdefault(block_hash, block) == block:
                self._hash_by_block[block] = block_hash
                self._evictable[block] = None
        self._ref_counts = [0] * (max(self._evictable, default=-1) + 1)
        self._empty = [
            block for block in reversed(range(len(self._ref_counts))) if block not in self._evictable
        ]

    def take_newly_cached(self) -> CachedBlocks:
        """Those cached since the last call, unless they have been evicted again."""
        newly_cached, self._newly_cached = self._newly_cached, {}
        return list(newly_cached.items())

    @property
    def num_free_blocks(self) -> int:
        return self.num_blocks - self.num_used_blocks

    @property
    def num_used_blocks(self) -> int:
        return len(self._ref_counts) - len(self._empty) - len(self._evictable)

    @property
    def num_used_tokens(self) -> int:
        return self.num_used_blocks * BLOCK_SIZE

    def allocate(self) -> int:
        # Blocks that were used before come first, so that memory is touched only as it is needed.
        if self._empty:
            block = self._empty.pop()
        elif len(self._ref_counts) < self.num_blocks:
            block = len(self._ref_counts)
            self._ref_counts.append(0)
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._block_by_hash[self._hash_by_block.pop(block)]
            self._newly_cached.pop(block, None)
        self._ref_counts[block] = 1
        return block

    def get_cached_block(self, block_hash: bytes) -> int | None:
        return self._block_by_hash.get(block_hash)

    def cache_block(self, block: int, block_hash: bytes) -> None:
        if block_hash not in self._block_by_hash:
            self._block_by_hash[block_hash] = block
            self._hash_by_block[block] = self._newly_cached[block] = block_hash

    def is_referenced(self, block: int) -> bool:
        return self._ref_counts[block] > 0

    def is_shared(self, block: int) -> bool:
        return self._ref_counts[block] > 1

    def add_references(self, blocks: Iterable[int]) -> int:
        """Adds one to each. Returns how many of them were free."""
        num_evictable = len(self._evictable)
        for block in blocks:
            self._evictable.pop(block, None)
            self._ref_counts[block] += 1
        return num_evictable - len(self._evictable)

    def free(self, blocks: Iterable[int]) -> int:
        """Drops one reference to each, and returns how many are now free. They are evicted in this order."""
        num_used = self.num_used_blocks
        for block in blocks:
            self._ref_counts[block] -= 1
            if self._ref_counts[block] > 0:
                continue
            if block in self._hash_by_block:
                self._evictable[block] = None
            else:
                self._empty.append(block)
        return num_used - self.num_used_blocks
