"""Rotary embedding with the KV cache write, and paged attention for prefill and decode alike.

A layer's key cache and value cache are each [slot, KV head, dimension].
"""

import triton
import triton.language as tl

from gpu_workers.backends.cuda.matmul import accumulate_dot
from gpu_workers.kv_cache.spec import BLOCK_SIZE

# Consecutive rows of one sequence that one program attends for.
MAX_SPAN_ROWS = 8
_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)
_KEYS_PER_TILE = tl.constexpr(64)


@triton.jit
def _normalise_and_rotate(
    heads: tl.tensor,
    mask: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    rotary_table: tl.tensor,
    position: tl.tensor,
    head_dim: tl.constexpr,
    padded_head_dim: tl.constexpr,
    half_rotary_dim: tl.constexpr,
) -> tl.tensor:
    """`heads` is a pointer, or a column of them. Dimension i rotates with dimension i + half_rotary_dim."""
    dims = tl.arange(0, padded_head_dim)[None, :]
    rotates, in_first_half = dims < 2 * half_rotary_dim, dims < half_rotary_dim
    partner_dims = tl.where(in_first_half, dims + half_rotary_dim, dims - half_rotary_dim)
    values = tl.load(heads + dims, mask & (dims < head_dim), 0.0)
    partners = tl.load(heads + partner_dims, mask & rotates, 0.0)
    if norm_weight is not None:
        inverse_rms = tl.rsqrt(tl.sum(values * values, 1) / head_dim + eps)[:, None]
        values *= inverse_rms * tl.load(norm_weight + dims, dims < head_dim, 0.0)
        partners *= inverse_rms * tl.load(norm_weight + partner_dims, rotates, 0.0)
    if rotary_table is not None:
        angles = rotary_table + position * 2 * half_rotary_dim + tl.minimum(dims, partner_dims)
        cosines = tl.load(angles, rotates, 1.0)
        sines = tl.load(angles + half_rotary_dim, rotates, 0.0)
        values = values * cosines + partners * tl.where(in_first_half, -sines, sines)
    return values


@triton.jit
def rotate_and_cache(
    qkv: tl.tensor,
    q_norm_weight: tl.tensor,
    k_norm_weight: tl.tensor,
    rotary_table: tl.tensor,
    positions: tl.tensor,
    slot_mapping: tl.tensor,
    queries: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    eps: tl.tensor,
    num_kv_heads: tl.constexpr,
    queries_per_kv: tl.constexpr,
    padded_queries_per_kv: tl.constexpr,
    head_dim: tl.constexpr,
    padded_head_dim: tl.constexpr,
    half_rotary_dim: tl.constexpr,
) -> None:
    """One program for each row and KV head. A row that only pads the batch has slot -1."""
    row, kv_head = tl.program_id(0), tl.program_id(1)
    position, slot = tl.load(positions + row), tl.load(slot_mapping + row).to(tl.int64)
    dims = tl.arange(0, padded_head_dim)[None, :]
    query_columns = num_kv_heads * queries_per_kv * head_dim
    qkv += row * (query_columns + 2 * num_kv_heads * head_dim)
    dtype = key_cache.dtype.element_ty

    query_index = tl.arange(0, padded_queries_per_kv)[:, None]
    head_starts = (kv_head * queries_per_kv + query_index) * head_dim
    is_head = query_index < queries_per_kv
    query = _normalise_and_rotate(
        qkv + head_starts,
        is_head,
        q_norm_weight,
        eps,
        rotary_table,
        position,
        head_dim,
        padded_head_dim,
        half_rotary_dim,
    )
    tl.store(queries + row * query_columns + head_starts + dims, query.to(dtype), is_head & (dims < head_dim))

    key_start = qkv + query_columns + kv_head * head_dim
    cache_offsets = (slot * num_kv_heads + kv_head) * head_dim + dims
    mask = dims < tl.where(slot >= 0, head_dim, 0)
    key = _normalise_and_rotate(
        key_start,
        mask,
        k_norm_weight,
        eps,
        rotary_table,
        position,
        head_dim,
        padded_head_dim,
        half_rotary_dim,
    )
    value = tl.load(key_start + num_kv_heads * head_dim + dims, mask, 0.0).to(dtype)
    # A masked slot's value is multiplied by zero, and zero times NaN is NaN. So a value that is not finite
    # is stored as zero with an infinite key, which spoils only the rows that may see this token.
    finite = tl.abs(value.to(tl.float32)) < float("inf")
    tl.store(key_cache + cache_offsets, tl.where(finite, key, float("inf")).to(dtype), mask)
    tl.store(value_cache + cache_offsets, tl.where(finite, value, tl.zeros_like(value)), mask)


@triton.jit
def paged_attention(
    queries: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    span_first_rows: tl.tensor,
    span_num_rows: tl.tensor,
    span_first_positions: tl.tensor,
    span_block_table_starts: tl.tensor,
    block_tables: tl.tensor,
    output: tl.tensor,
    log2_scale: tl.tensor,
    sliding_window: tl.tensor,
    num_kv_heads: tl.constexpr,
    queries_per_kv: tl.constexpr,
    padded_queries: tl.constexpr,
    head_dim: tl.constexpr,
    padded_head_dim: tl.constexpr,
) -> None:
    """An online softmax, with one program for each span and KV head.

    Tiles of keys are aligned to absolute position, and one that a row cannot see leaves its sums unchanged.
    """
    span, kv_head = tl.program_id(0), tl.program_id(1)
    first_position = tl.load(span_first_positions + span)
    end_position = first_position + tl.load(span_num_rows + span)
    block_table = block_tables + tl.load(span_block_table_starts + span)
    query_index, dims = tl.arange(0, padded_queries)[:, None], tl.arange(0, padded_head_dim)[None, :]
    row = tl.load(span_first_rows + span) + query_index // queries_per_kv
    position = first_position + query_index // queries_per_kv
    head = kv_head * queries_per_kv + query_index % queries_per_kv
    offsets = (row * num_kv_heads * queries_per_kv + head) * head_dim + dims
    mask = (position < end_position) & (dims < head_dim)
    query = tl.load(queries + offsets, mask, 0.0)

    max_score = tl.full((padded_queries,), -1e30, tl.float32)
    exp_sum = tl.zeros((padded_queries,), tl.float32)
    accumulator = tl.zeros((padded_queries, padded_head_dim), tl.float32)
    first_tile = tl.maximum(first_position + 1 - sliding_window, 0) // _KEYS_PER_TILE * _KEYS_PER_TILE
    for tile in range(first_tile, end_position, _KEYS_PER_TILE):
        key_positions = tile + tl.arange(0, _KEYS_PER_TILE)
        blocks = tl.load(block_table + key_positions // _BLOCK_SIZE, key_positions < end_position, 0)
        slots = blocks.to(tl.int64) * _BLOCK_SIZE + key_positions % _BLOCK_SIZE
        cache_offsets = (slots * num_kv_heads + kv_head)[:, None] * head_dim + dims
        cache_mask = (key_positions[:, None] < end_position) & (dims < head_dim)
        keys = tl.load(key_cache + cache_offsets, cache_mask, 0.0)
        scores = tl.zeros((padded_queries, _KEYS_PER_TILE), tl.float32)
        scores = accumulate_dot(scores, query, tl.trans(keys)) * log2_scale
        # Minus infinity from a broken key would pass for a masked slot.
        scores = tl.where(scores == float("-inf"), float("inf"), scores)
        distance = position - key_positions[None, :]
        scores = tl.where((distance >= 0) & (distance < sliding_window), scores, float("-inf"))
        new_max = tl.maximum(max_score, tl.max(scores, 1))
        probs, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(max_score - new_max)
        max_score, exp_sum = new_max, exp_sum * rescale + tl.sum(probs, 1)
        values = tl.load(value_cache + cache_offsets, cache_mask, 0.0)
        accumulator = accumulate_dot(accumulator * rescale[:, None], probs.to(query.dtype), values)
    tl.store(output + offsets, (accumulator / tl.where(mask, exp_sum[:, None], 1.0)).to(query.dtype), mask)
