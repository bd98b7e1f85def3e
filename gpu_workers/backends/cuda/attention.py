"""Rotary positions with the cache write, and paged attention for prefill and decode alike.

A layer's keys and values are each [slot, KV head, head size].
"""

import triton
import triton.language as tl

from gpu_workers.backends.cuda.product import add_product
from gpu_workers.block_pool import BLOCK_TOKENS

# Consecutive rows of one sequence that one program attends for.
SPAN_ROWS = 8
_BLOCK_TOKENS = tl.constexpr(BLOCK_TOKENS)
_KEYS_PER_STEP = tl.constexpr(64)


@triton.jit
def _normalise_and_rotate(
    heads: tl.tensor,
    inside: tl.tensor,
    scale: tl.tensor,
    epsilon: tl.tensor,
    angles: tl.tensor,
    position: tl.tensor,
    size: tl.constexpr,
    padded_size: tl.constexpr,
    half: tl.constexpr,
) -> tl.tensor:
    """`heads` is a pointer, or a column of them. Dimension i turns with dimension i + half."""
    index = tl.arange(0, padded_size)[None, :]
    turns = index < 2 * half
    partner = tl.where(index < half, index + half, index - half)
    own = tl.load(heads + index, inside & (index < size), 0.0)
    other = tl.load(heads + partner, inside & turns, 0.0)
    if scale is not None:
        factor = tl.rsqrt(tl.sum(own * own, 1) / size + epsilon)[:, None]
        own *= factor * tl.load(scale + index, index < size, 0.0)
        other *= factor * tl.load(scale + partner, turns, 0.0)
    if angles is not None:
        cosines = angles + position * 2 * half + tl.minimum(index, partner)
        sines = tl.load(cosines + half, turns, 0.0)
        own = own * tl.load(cosines, turns, 1.0) + other * tl.where(index < half, -sines, sines)
    return own


@triton.jit
def rotate_and_store(
    source: tl.tensor,
    query_scale: tl.tensor,
    key_scale: tl.tensor,
    angles: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    epsilon: tl.tensor,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    padded_group: tl.constexpr,
    size: tl.constexpr,
    padded_size: tl.constexpr,
    half: tl.constexpr,
) -> None:
    """One program for each row and KV head. A row that only pads the batch has slot -1."""
    row, head = tl.program_id(0), tl.program_id(1)
    position, slot = tl.load(positions + row), tl.load(slots + row).to(tl.int64)
    member, index = tl.arange(0, padded_group)[:, None], tl.arange(0, padded_size)[None, :]
    source += row * kv_heads * (group + 2) * size
    narrow = keys.dtype.element_ty

    first, inside = (head * group + member) * size, member < group
    query = _normalise_and_rotate(
        source + first, inside, query_scale, epsilon, angles, position, size, padded_size, half
    )
    tl.store(
        queries + row * kv_heads * group * size + first + index, query.to(narrow), inside & (index < size)
    )

    source += (kv_heads * group + head) * size
    places, written = (slot * kv_heads + head) * size + index, index < tl.where(slot >= 0, size, 0)
    key = _normalise_and_rotate(
        source, written, key_scale, epsilon, angles, position, size, padded_size, half
    )
    value = tl.load(source + kv_heads * size + index, written, 0.0).to(narrow)
    # Zero times NaN is not zero. Moved to the key, a fault reaches only the rows that may see this token.
    finite = tl.abs(value.to(tl.float32)) < float("inf")
    tl.store(keys + places, tl.where(finite, key, float("inf")).to(narrow), written)
    tl.store(values + places, tl.where(finite, value, tl.zeros_like(value)), written)


@triton.jit
def attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    spans: tl.tensor,
    tables: tl.tensor,
    target: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    padded_queries: tl.constexpr,
    size: tl.constexpr,
    padded_size: tl.constexpr,
) -> None:
    """One program for each span and KV head.

    Steps are aligned to absolute position, and one that a row cannot see leaves its sums as they were.
    """
    span, head = spans + 4 * tl.program_id(0), tl.program_id(1)
    first_row, rows, start, table = tl.load(span), tl.load(span + 1), tl.load(span + 2), tl.load(span + 3)
    query, index = tl.arange(0, padded_queries)[:, None], tl.arange(0, padded_size)[None, :]
    position, end = start + query // group, start + rows
    places = (((first_row + query // group) * kv_heads + head) * group + query % group) * size + index
    inside = (position < end) & (index < size)
    own = tl.load(queries + places, inside, 0.0)

    peak = tl.full((padded_queries,), -1e30, tl.float32)
    total = tl.zeros((padded_queries,), tl.float32)
    sums = tl.zeros((padded_queries, padded_size), tl.float32)
    first_step = tl.maximum(start + 1 - window, 0) // _KEYS_PER_STEP * _KEYS_PER_STEP
    for step in range(first_step, end, _KEYS_PER_STEP):
        seen = step + tl.arange(0, _KEYS_PER_STEP)
        block = tl.load(tables + table + seen // _BLOCK_TOKENS, seen < end, 0).to(tl.int64)
        cached = ((block * _BLOCK_TOKENS + seen % _BLOCK_TOKENS) * kv_heads + head)[:, None] * size + index
        written = (seen[:, None] < end) & (index < size)
        scores = tl.zeros((padded_queries, _KEYS_PER_STEP), tl.float32)
        scores = add_product(scores, own, tl.trans(tl.load(keys + cached, written, 0.0))) * scale
        # Minus infinity from a broken key would pass for a masked slot.
        scores = tl.where(scores == float("-inf"), float("inf"), scores)
        distance = position - seen[None, :]
        scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, kept = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * kept + tl.sum(weights, 1)
        sums = add_product(
            sums * kept[:, None], weights.to(own.dtype), tl.load(values + cached, written, 0.0)
        )
    tl.store(target + places, (sums / tl.where(inside, total[:, None], 1.0)).to(own.dtype), inside)
