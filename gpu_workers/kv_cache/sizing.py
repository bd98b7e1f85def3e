"""Decides how many blocks the KV cache gets."""

import torch

from gpu_workers.kv_cache.spec import BLOCK_SIZE, blocks_for
from gpu_workers.memory import available_bytes, available_gpu_bytes, format_size, out_of_gpu_memory
from tokenline.errors import StartupError
from tokenline.runtime.settings import Settings

# Of the ordinary memory that is left once the weights are loaded.
_CPU_MEMORY_FRACTION = 0.5


def choose_num_blocks(
    block_bytes: int, device: torch.device, max_useful_blocks: int, settings: Settings
) -> int:
    # A rank with no KV head has blocks of no size.
    block_bytes = max(1, block_bytes)
    if device.type == "cuda":
        rank_bytes = available = available_gpu_bytes(settings)
        if available < block_bytes:
            raise out_of_gpu_memory()
    else:
        available = available_bytes()
        rank_bytes = int(available * _CPU_MEMORY_FRACTION / settings.workers / settings.tensor_parallel)
    if settings.kv_cache_tokens is None:
        return max(1, min(max_useful_blocks, rank_bytes // block_bytes))
    num_blocks = blocks_for(settings.kv_cache_tokens)
    if num_blocks * block_bytes > available:
        raise StartupError(
            f"--kv-cache-tokens {settings.kv_cache_tokens} needs {format_size(num_blocks * block_bytes)}, "
            f"and {format_size(available)} is available: "
            f"room for {available // block_bytes * BLOCK_SIZE} tokens."
        )
    return num_blocks
