"""Chooses the scheduler's limits from the settings, the hardware and what every rank can manage."""

from dataclasses import replace

from gpu_workers.backends.interface import BatchLimits, LoadedWeights
from gpu_workers.distributed.group import TensorParallelGroup
from gpu_workers.engine.config import SchedulerConfig
from gpu_workers.kv_cache.sizing import NOTHING_IN_FILES, FileBackedMemory, SideCacheNeeds, choose_cache_size
from gpu_workers.kv_cache.spec import BLOCK_SIZE, blocks_for
from tokenline.runtime.settings import Settings

# Attention to one request's context may take this part of the longest step, while others wait for it.
_REQUEST_ATTENTION_SHARE = 1 / 16
# A cached number has 2 bytes, and some 4 query heads read it.
_MULTIPLY_ADDS_PER_CACHE_BYTE = 2
# A very small model's steps are mostly overhead, which smaller chunks would only repeat.
_MIN_PLAIN_PREFILL_DEPTH = 4096
# Its own, and snapshots for the prefix cache.
_STATE_SLOTS_PER_SEQUENCE = 4
# Enough for one stream to speculate.
_MIN_USEFUL_STATE_SLOTS = 64


def choose_scheduler_config(
    weights: LoadedWeights,
    settings: Settings,
    tp_group: TensorParallelGroup,
    in_files: FileBackedMemory = NOTHING_IN_FILES,
) -> SchedulerConfig:
    budget = weights.step_budget
    max_batched_tokens = settings.max_batch_tokens or budget.tokens_per_step(weights.multiply_adds_per_token)
    config = SchedulerConfig(
        # The cache is sized last, from the memory that a warm-up step leaves.
        num_blocks=1,
        max_model_len=weights.max_model_len,
        max_num_batched_tokens=max_batched_tokens,
        max_num_seqs=min(settings.max_batch_size, max_batched_tokens),
        max_prefill_tokens=settings.max_prefill_tokens or budget.max_prefill_tokens,
        num_speculative_tokens=settings.speculate,
        max_speculative_batch_tokens=budget.max_speculative_batch_tokens,
        max_context_tokens_per_request=_max_context_tokens_per_request(weights),
        plain_prefill_depth=_plain_prefill_depth(weights),
        sliding_window=weights.sliding_window,
        max_loras=settings.max_loras,
    )
    config = _lowest_of_all_ranks(config, tp_group)
    weights.warm_up(batch_limits(weights, config))
    max_useful_blocks = config.max_num_seqs * blocks_for(weights.max_model_len)
    side_needs = _side_cache_needs(weights, config)
    size = choose_cache_size(
        weights.block_bytes, max_useful_blocks, side_needs, weights.device, settings, in_files
    )
    config = replace(
        config,
        num_blocks=size.num_blocks,
        num_window_blocks=size.num_side_units if weights.sliding_window else 0,
        num_state_slots=size.num_side_units if weights.is_recurrent else 0,
    )
    return _lowest_of_all_ranks(config, tp_group)


def cache_bytes(weights: LoadedWeights, config: SchedulerConfig) -> int:
    window_bytes = config.num_window_blocks * weights.window_block_bytes
    return (
        config.num_blocks * weights.block_bytes
        + window_bytes
        + config.num_state_slots * weights.state_slot_bytes
    )


def batch_limits(weights: LoadedWeights, config: SchedulerConfig) -> BatchLimits:
    return BatchLimits(
        max_num_tokens=config.max_num_batched_tokens,
        max_num_logits=config.max_num_logits,
        vocab_size=weights.vocab_size,
        max_model_len=weights.max_model_len,
        num_blocks=config.num_blocks,
        num_window_blocks=config.num_window_blocks,
        num_state_slots=config.num_state_slots,
    )


def _side_cache_needs(weights: LoadedWeights, config: SchedulerConfig) -> SideCacheNeeds:
    context_blocks = blocks_for(weights.max_model_len)
    if weights.sliding_window:
        per_sequence = config.max_window_blocks
        # As many again stay in the prefix cache.
        most = 2 * config.max_num_seqs * per_sequence
        blocks_per_unit = -(-context_blocks // per_sequence)
        return SideCacheNeeds(
            weights.window_block_bytes, per_sequence, most, blocks_per_unit, holds_tokens=True
        )
    if weights.is_recurrent:
        most = max(_MIN_USEFUL_STATE_SLOTS, _STATE_SLOTS_PER_SEQUENCE * config.max_num_seqs)
        return SideCacheNeeds(weights.state_slot_bytes, 1, most, context_blocks)
    return SideCacheNeeds()


def _multiply_adds_per_context_token(weights: LoadedWeights) -> int:
    # A rank beyond the number of KV heads holds no cache.
    return (
        max(1, (weights.block_bytes or weights.window_block_bytes) // BLOCK_SIZE)
        * _MULTIPLY_ADDS_PER_CACHE_BYTE
    )


def _max_context_tokens_per_request(weights: LoadedWeights) -> int:
    multiply_adds = weights.step_budget.multiply_adds * _REQUEST_ATTENTION_SHARE
    return int(multiply_adds / _multiply_adds_per_context_token(weights))


def _plain_prefill_depth(weights: LoadedWeights) -> int:
    """The position at which a token's attention is as much work as its matmuls."""
    depth = weights.multiply_adds_per_token // _multiply_adds_per_context_token(weights)
    return max(_MIN_PLAIN_PREFILL_DEPTH, depth)


def _lowest_of_all_ranks(config: SchedulerConfig, tp_group: TensorParallelGroup) -> SchedulerConfig:
    by_rank = tp_group.all_gather_json(vars(config))
    return SchedulerConfig(**{name: min(limits[name] for limits in by_rank) for name in vars(config)})
