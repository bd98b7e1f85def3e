"""Decides what fits: the weights, the cache and a step."""

from dataclasses import replace

import torch

from gpu_workers.backends.interface import Capacity, Weights
from gpu_workers.block_pool import BLOCK_TOKENS, blocks_for
from gpu_workers.group.collectives import Group
from gpu_workers.memory import available_bytes
from gpu_workers.scheduler import SchedulerLimits
from tokenline.errors import StartupError
from tokenline.settings import Settings

# Of the ordinary memory that is left once the weights are loaded.
_CACHE_SHARE = 0.5
_GPU_ADVICE = (
    "Try a smaller model, --tensor-parallel over more GPUs, a lower --max-batch-tokens or --max-batch-size, "
    "another --gpu-memory-fraction, or stopping other programs that use this GPU."
)


def size_text(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def check_weights_fit(weight_bytes: int, device: torch.device, settings: Settings) -> None:
    on_gpu = device.type == "cuda"
    if weight_bytes > (available := _gpu_room(settings) if on_gpu else available_bytes()):
        advice = (
            "Try a smaller model, fewer --workers, a higher memory limit, "
            "or --tensor-parallel with ranks on several hosts."
        )
        raise StartupError(
            f"{settings.model} needs {size_text(weight_bytes)} for its weights, and {size_text(available)} "
            f"of {'GPU ' * on_gpu}memory is available. {_GPU_ADVICE if on_gpu else advice}"
        )


def out_of_gpu_memory() -> StartupError:
    free, total = torch.cuda.mem_get_info()
    return StartupError(
        f"The GPU ran out of memory at start-up. Of its {size_text(total)}, this rank holds "
        f"{size_text(torch.cuda.memory_reserved())} and {size_text(free)} is free. {_GPU_ADVICE}"
    )


def capacity_of(weights: Weights, limits: SchedulerLimits) -> Capacity:
    return Capacity(
        limits.step_tokens, limits.output_rows, weights.vocabulary, weights.context, limits.blocks
    )


def choose_limits(weights: Weights, settings: Settings, group: Group) -> SchedulerLimits:
    """What every rank can manage."""
    pace = weights.pace
    step_tokens = settings.max_batch_tokens or pace.step_rows(weights.work_per_token)
    sequences = min(settings.max_batch_size, step_tokens)
    prefill = settings.max_prefill_tokens or pace.prefill_rows
    own = [1, weights.context, step_tokens, sequences, prefill, settings.speculate, pace.spare_rows]
    limits = SchedulerLimits(*map(min, zip(*group.collect(own), strict=True)))
    weights.warm_up(capacity_of(weights, limits))
    blocks = _cache_blocks(weights, limits.sequences * blocks_for(weights.context), settings)
    return replace(limits, blocks=min(group.collect(blocks)))


def _gpu_room(settings: Settings) -> int:
    free, total = torch.cuda.mem_get_info()
    return max(0, int(free - (1 - settings.gpu_memory_fraction) * total))


def _cache_blocks(weights: Weights, most_useful: int, settings: Settings) -> int:
    block_bytes = max(1, weights.block_bytes)
    if weights.device.type == "cuda":
        own_bytes = available = _gpu_room(settings)
        if available < block_bytes:
            raise out_of_gpu_memory()
    else:
        available = available_bytes()
        own_bytes = int(available * _CACHE_SHARE / settings.workers / settings.tensor_parallel)
    if settings.kv_cache_tokens is None:
        return max(1, min(most_useful, own_bytes // block_bytes))
    blocks = blocks_for(settings.kv_cache_tokens)
    if blocks * block_bytes > available:
        raise StartupError(
            f"--kv-cache-tokens {settings.kv_cache_tokens} needs {size_text(blocks * block_bytes)}, and "
            f"{size_text(available)} is available: room for {available // block_bytes * BLOCK_TOKENS} tokens."
        )
    return blocks
