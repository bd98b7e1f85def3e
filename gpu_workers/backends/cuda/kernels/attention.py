"""Paged attention, for prefill and decode alike.

The context is cut into segments at fixed positions. Each segment's softmax starts from nothing, and the
segments are folded from left to right. One program may do all of that, or each segment may have a program
and `fold_segments` the rest: the arithmetic is the same. A key, tile or segment that a row cannot see leaves
its sums as they were.
"""

import triton
import triton.language as tl

from gpu_workers.backends.cuda.kernels.arithmetic import accumulate_dot, only_if, rounded
from gpu_workers.kv_cache.spec import BLOCK_SIZE

SEGMENT_SIZE = 512
# Consecutive rows of a sequence with some of their segments. The first partial is -1 if those are all.
ITEM_FIELDS = (
    "first_row",
    "num_rows",
    "first_position",
    "block_table_start",
    "first_segment",
    "end_segment",
    "first_partial",
)
# A row whose segments were computed apart.
FOLD_FIELDS = ("row", "first_partial", "partials_per_segment", "num_segments")

_SEGMENT_SIZE = tl.constexpr(SEGMENT_SIZE)
_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)
_ITEM_SIZE = tl.constexpr(len(ITEM_FIELDS))
_FOLD_SIZE = tl.constexpr(len(FOLD_FIELDS))
# The highest score of no keys at all. Minus infinity would give NaN.
_NO_SCORE = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(1.4426950408889634)
# Their loads do not wait for each other.
_SEGMENTS_FOLDED_AT_ONCE = tl.constexpr(8)


@triton.jit
def _fold_scores(
    max_score: tl.tensor, exp_sum: tl.tensor, next_max: tl.tensor, next_sum: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The new highest score and sum of exponentials, and the factors on the old values and on the next."""
    new_max = tl.maximum(max_score, next_max)
    old_factor, next_factor = tl.exp2(max_score - new_max), tl.exp2(next_max - new_max)
    return new_max, exp_sum * old_factor + next_sum * next_factor, old_factor[:, None], next_factor[:, None]


@triton.jit
def _normaliser(
    max_score: tl.tensor, exp_sum: tl.tensor, sinks: tl.tensor, heads: tl.tensor, is_query: tl.tensor
) -> tl.tensor:
    """The factor on the folded values."""
    if sinks is not None:
        exp_sum += tl.exp2(tl.load(sinks + heads, is_query, 0.0) * _LOG2_E - max_score)
    return (1 / tl.where(is_query, exp_sum, 1.0))[:, None]


@triton.jit
def _queries_of(
    item: tl.tensor, kv_head: tl.tensor, queries_per_kv: tl.constexpr, tile_queries: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each query's row within the item, its head, and whether it exists."""
    num_rows = tl.load(item + 1)
    # The minimum is 0. It stops the compiler from holding all that follows in registers throughout.
    own_queries = tl.arange(0, tile_queries) + tl.minimum(num_rows, 0)
    own_rows = own_queries // queries_per_kv
    return own_rows, kv_head * queries_per_kv + own_queries % queries_per_kv, own_rows < num_rows


@triton.jit
def _load_dims(
    heads: tl.tensor,
    is_head: tl.tensor,
    dims: tl.tensor,
    head_dim: tl.constexpr,
    padded_head_dim: tl.constexpr,
) -> tl.tensor:
    mask = is_head[:, None] if head_dim == padded_head_dim else is_head[:, None] & (dims < head_dim)
    return tl.load(heads + dims, mask, 0.0)


@triton.jit
def _attend_segment(
    query: tl.tensor,
    last_keys: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    block_table: tl.tensor,
    first_key: tl.tensor,
    end_key: tl.tensor,
    first_dim: tl.tensor,
    log2_scale: tl.tensor,
    sliding_window: tl.constexpr,
    slot_size: tl.constexpr,
    head_dim: tl.constexpr,
    tile_keys: tl.constexpr,
    tile_dims: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """An online softmax over tiles at fixed positions. Slots outside the keys given may hold anything."""
    key_dims, low_dims = (
        tl.arange(0, query.shape[1])[None, :],
        first_dim + tl.arange(0, tile_dims // 2)[None, :],
    )
    max_score = tl.full((query.shape[0],), _NO_SCORE, tl.float32)
    exp_sum = tl.zeros((query.shape[0],), tl.float32)
    # In halves no wider than they are tall. Triton then gives each warp whole rows, which need no barrier.
    low_sums = tl.zeros((query.shape[0], tile_dims // 2), tl.float32)
    high_sums = tl.zeros((query.shape[0], tile_dims // 2), tl.float32)
    for tile in range(first_key // tile_keys * tile_keys, end_key, tile_keys):
        positions = tile + tl.arange(0, tile_keys)
        is_key = (positions >= first_key) & (positions < end_key)
        blocks = tl.load(block_table + positions // _BLOCK_SIZE, is_key, 0)
        starts = (blocks * _BLOCK_SIZE + positions % _BLOCK_SIZE).to(tl.int64)[:, None] * slot_size
        keys = _load_dims(key_cache + starts, is_key, key_dims, head_dim, query.shape[1])
        scores = accumulate_dot(tl.zeros((query.shape[0], tile_keys), tl.float32), query, tl.trans(keys))
        # Minus infinity from a broken key would pass for a masked slot. Times zero, it is NaN.
        scores = tl.fma(scores, 0.0, scores * log2_scale)
        own_keys, own_last_keys = tl.arange(0, tile_keys)[None, :], (last_keys - tile)[:, None]
        is_visible = own_keys <= own_last_keys
        if sliding_window:
            is_visible &= own_keys > own_last_keys - sliding_window
        scores = tl.where(is_visible, scores, float("-inf"))
        new_max = tl.maximum(max_score, tl.max(scores, 1))
        probs, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(max_score - new_max)
        max_score, exp_sum = new_max, exp_sum * rescale + tl.sum(probs, 1)
        weights = rounded(probs, query.dtype)
        low_values = _load_dims(value_cache + starts, is_key, low_dims, head_dim, query.shape[1])
        high_values = _load_dims(
            value_cache + starts, is_key, low_dims + tile_dims // 2, head_dim, query.shape[1]
        )
        low_sums = accumulate_dot(low_sums * rescale[:, None], weights, low_values)
        high_sums = accumulate_dot(high_sums * rescale[:, None], weights, high_values)
    return max_score, exp_sum, low_sums, high_sums


@triton.jit
def attend_segments(
    queries: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    sinks: tl.tensor,
    block_tables: tl.tensor,
    items: tl.tensor,
    num_items: tl.tensor,
    partial_scores: tl.tensor,
    partial_values: tl.tensor,
    output: tl.tensor,
    scale: tl.tensor,
    first_scratch: tl.tensor,
    sliding_window: tl.constexpr,
    num_kv_heads: tl.constexpr,
    queries_per_kv: tl.constexpr,
    head_dim: tl.constexpr,
    padded_head_dim: tl.constexpr,
    tile_queries: tl.constexpr,
    tile_keys: tl.constexpr,
    tile_dims: tl.constexpr,
) -> None:
    """A program has one KV head and some dimensions of its values, and takes every so many items.

    Between an item's segments its values wait in scratch partials, since registers have no room for them.
    """
    num_heads: tl.constexpr = num_kv_heads * queries_per_kv
    kv_head, first_dim = tl.program_id(0) % num_kv_heads, tl.program_id(0) // num_kv_heads * tile_dims
    key_dims = tl.arange(0, padded_head_dim)[None, :]

    # What was hoisted out of these two loops would spill, so an item's fields are read where they are used.
    for index in tl.range(tl.program_id(1), tl.load(num_items), tl.num_programs(1), disable_licm=True):
        item = items + index * _ITEM_SIZE
        own_rows, heads, is_query = _queries_of(item, kv_head, queries_per_kv, tile_queries)
        starts = ((tl.load(item) + own_rows) * num_heads + heads)[:, None] * head_dim
        query = _load_dims(queries + starts, is_query, key_dims, head_dim, padded_head_dim)
        total_max = tl.full((tile_queries,), _NO_SCORE, tl.float32)
        total_sum = tl.zeros((tile_queries,), tl.float32)
        for segment in tl.range(tl.load(item + 4), tl.load(item + 5), disable_licm=True):
            first_position = tl.load(item + 2)
            first_key = first_position + 1 - sliding_window if sliding_window else 0
            max_score, exp_sum, low_sums, high_sums = _attend_segment(
                query,
                first_position + _queries_of(item, kv_head, queries_per_kv, tile_queries)[0],
                key_cache + kv_head * head_dim,
                value_cache + kv_head * head_dim,
                block_tables + tl.load(item + 3),
                tl.maximum(segment * _SEGMENT_SIZE, first_key),
                tl.minimum((segment + 1) * _SEGMENT_SIZE, first_position + tl.load(item + 1)),
                first_dim,
                scale * _LOG2_E,
                sliding_window,
                num_kv_heads * head_dim,
                head_dim,
                tile_keys,
                tile_dims,
            )
            total_max, total_sum, old_factor, next_factor = _fold_scores(
                total_max, total_sum, max_score, exp_sum
            )
            rows, own_heads, exists = _queries_of(item, kv_head, queries_per_kv, tile_queries)
            output_starts = ((tl.load(item) + rows) * num_heads + own_heads)[:, None] * head_dim
            normaliser = _normaliser(total_max, total_sum, sinks, own_heads, exists)
            first_segment, end_segment, first_partial = (
                tl.load(item + 4),
                tl.load(item + 5),
                tl.load(item + 6),
            )
            own_scratch = first_scratch + tl.program_id(1) * (tile_queries // queries_per_kv)
            partials = (
                tl.where(first_partial < 0, own_scratch, first_partial) + rows
            ) * num_heads + own_heads
            if first_partial >= 0:
                tl.store(partial_scores + 2 * partials, total_max, only_if(exists, first_dim == 0))
                tl.store(partial_scores + 2 * partials + 1, total_sum, only_if(exists, first_dim == 0))
            for half in tl.static_range(2):
                dims = first_dim + half * (tile_dims // 2) + tl.arange(0, tile_dims // 2)[None, :]
                mask = exists[:, None] & (dims < head_dim)
                own_partials = partial_values + (partials[:, None] * head_dim + dims)
                earlier = tl.load(own_partials, only_if(mask, segment > first_segment), 0.0)
                folded = earlier * old_factor + (high_sums if half else low_sums) * next_factor
                if (first_partial < 0) & (segment + 1 == end_segment):
                    tl.store(output + (output_starts + dims), rounded(folded * normaliser, query.dtype), mask)
                else:
                    tl.store(own_partials, folded, mask)
            tl.debug_barrier()


@triton.jit
def fold_segments(
    partial_scores: tl.tensor,
    partial_values: tl.tensor,
    sinks: tl.tensor,
    folds: tl.tensor,
    num_folds: tl.tensor,
    output: tl.tensor,
    num_heads: tl.constexpr,
    head_dim: tl.constexpr,
    padded_head_dim: tl.constexpr,
    tile_heads: tl.constexpr,
) -> None:
    heads = tl.program_id(0) * tile_heads + tl.arange(0, tile_heads)
    dims = tl.arange(0, padded_head_dim)[None, :]
    is_head = heads < num_heads
    mask = is_head[:, None] & (dims < head_dim)
    for index in range(tl.program_id(1), tl.load(num_folds), tl.num_programs(1)):
        fold = folds + index * _FOLD_SIZE
        first_partial, partials_per_segment, num_segments = (
            tl.load(fold + 1),
            tl.load(fold + 2),
            tl.load(fold + 3),
        )
        max_score = tl.full((tile_heads,), _NO_SCORE, tl.float32)
        exp_sum = tl.zeros((tile_heads,), tl.float32)
        values = tl.zeros((tile_heads, padded_head_dim), tl.float32)
        for first_segment in range(0, num_segments, _SEGMENTS_FOLDED_AT_ONCE):
            for step in tl.static_range(_SEGMENTS_FOLDED_AT_ONCE):
                exists = first_segment + step < num_segments
                partials = (first_partial + (first_segment + step) * partials_per_segment) * num_heads + heads
                next_max = tl.load(partial_scores + 2 * partials, only_if(is_head, exists), _NO_SCORE)
                next_sum = tl.load(partial_scores + 2 * partials + 1, only_if(is_head, exists), 0.0)
                next_values = tl.load(
                    partial_values + partials[:, None] * head_dim + dims, only_if(mask, exists), 0.0
                )
                max_score, exp_sum, old_factor, next_factor = _fold_scores(
                    max_score, exp_sum, next_max, next_sum
                )
                values = values * old_factor + next_values * next_factor
        attended = values * _normaliser(max_score, exp_sum, sinks, heads, is_head)
        offsets = (tl.load(fold).to(tl.int64) * num_heads + heads)[:, None] * head_dim + dims
        tl.store(output + offsets, rounded(attended, output.dtype.element_ty), mask)
