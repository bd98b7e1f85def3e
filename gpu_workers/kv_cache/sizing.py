"""Decides how many blocks the KV cache gets, and how large its side cache is."""

from typing import NamedTuple

import torch

from gpu_workers.kv_cache.spec import BLOCK_SIZE, blocks_for
from gpu_workers.memory import available_bytes, available_gpu_bytes, format_size, out_of_gpu_memory
from tokenline.errors import NotEnoughMemory
from tokenline.runtime.settings import Settings

# Of the ordinary memory that is left once the weights are loaded.
_CPU_MEMORY_FRACTION = 0.5
# Of the cache's memory, the most that recurrent states or window blocks take, if other layers need some too.
_SIDE_CACHE_FRACTION = 0.5
# With --kv-cache-tokens, there is a slot for a recurrent state for this many blocks, and at least a few.
_BLOCKS_PER_STATE_SLOT = 8
_MIN_STATE_SLOTS = 16


class SideCacheNeeds(NamedTuple):
    """Its units are window blocks, or slots for recurrent states."""

    unit_bytes: int = 0
    # For one sequence of any length, and for the largest batch.
    min_units: int = 0
    max_useful_units: int = 0
    # Sequences that hold one unit can hold at most this many blocks with it.
    blocks_per_unit: int = 0
    # They are window blocks.
    holds_tokens: bool = False


class CacheSize(NamedTuple):
    num_blocks: int
    num_side_units: int


class FileBackedMemory(NamedTuple):
    """What a rank has that `available_bytes` does not see as its own."""

    # Of all workers on this host.
    mapped_weight_bytes: int = 0
    # Of the cache that it takes over: its size, and how much of that is already in memory.
    inherited_bytes: int = 0
    inherited_resident_bytes: int = 0
    # What the caches of other models may yet grow into.
    other_cache_bytes: int = 0


NOTHING_IN_FILES = FileBackedMemory()


def choose_cache_size(
    block_bytes: int,
    max_useful_blocks: int,
    side: SideCacheNeeds,
    device: torch.device,
    settings: Settings,
    in_files: FileBackedMemory = NOTHING_IN_FILES,
) -> CacheSize:
    if device.type == "cuda":
        rank_bytes = available = available_gpu_bytes(settings)
        if available < max(1, block_bytes):
            raise out_of_gpu_memory()
    else:
        available = max(0, available_bytes() - in_files.mapped_weight_bytes)
        # Some of that has been taken already, and would count twice. So it takes at most three quarters.
        unclaimed = max(available // 4, available - in_files.other_cache_bytes)
        rank_bytes = int(unclaimed * _CPU_MEMORY_FRACTION / settings.workers / settings.tensor_parallel)
        # With a smaller cache, a successor would drop blocks and might not hold what it recovers.
        affordable_bytes = rank_bytes + in_files.inherited_resident_bytes
        rank_bytes = max(rank_bytes, min(in_files.inherited_bytes, affordable_bytes))
        available += in_files.inherited_resident_bytes
    # A rank with no KV head has blocks of no size.
    side_bytes = rank_bytes * _SIDE_CACHE_FRACTION if block_bytes else rank_bytes
    num_units = min(side.max_useful_units, max(side.min_units, int(side_bytes / max(1, side.unit_bytes))))
    if settings.kv_cache_tokens is None:
        # More units than blocks would be of no use.
        num_units = min(num_units, max(1, rank_bytes // max(1, block_bytes + side.unit_bytes)))
        affordable_blocks = (rank_bytes - num_units * side.unit_bytes) // max(1, block_bytes)
        if num_units:
            max_useful_blocks = min(max_useful_blocks, num_units * side.blocks_per_unit)
        num_blocks = max(1, min(max_useful_blocks, affordable_blocks))
        return CacheSize(num_blocks, min(num_units, num_blocks))
    num_blocks = blocks_for(settings.kv_cache_tokens)
    if side.holds_tokens:
        # As many tokens as the blocks hold, if there is room. Long sequences need fewer.
        affordable = (available * _CPU_MEMORY_FRACTION - num_blocks * block_bytes) // max(1, side.unit_bytes)
        num_units = max(side.min_units, int(affordable)) if block_bytes else num_blocks
    else:
        num_units = min(num_units, max(_MIN_STATE_SLOTS, num_blocks // _BLOCKS_PER_STATE_SLOT))
    num_units = min(num_units, side.max_useful_units, num_blocks)
    num_bytes = num_blocks * block_bytes + num_units * side.unit_bytes
    if num_bytes > available:
        raise NotEnoughMemory(
            f"--kv-cache-tokens {settings.kv_cache_tokens} needs {format_size(num_bytes)}, "
            f"and {format_size(available)} is available: "
            f"room for {num_blocks * available // num_bytes * BLOCK_SIZE} tokens."
        )
    return CacheSize(num_blocks, num_units)
