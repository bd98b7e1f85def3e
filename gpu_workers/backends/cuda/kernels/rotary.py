"""Norms and rotates the heads of a step's rows, and writes their keys and values to the cache."""

import triton
import triton.language as tl

from gpu_workers.backends.cuda.kernels.arithmetic import rounded


@triton.jit
def _normalise_and_rotate(
    heads: tl.tensor,
    is_head: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    rotary_table: tl.tensor,
    positions: tl.tensor,
    head_dim: tl.constexpr,
    padded_head_dim: tl.constexpr,
    half_rotary_dim: tl.constexpr,
) -> tl.tensor:
    """`heads` is a column of pointers. Dimension i rotates with dimension i + half_rotary_dim."""
    dims = tl.arange(0, padded_head_dim)[None, :]
    rotates, in_first_half = dims < 2 * half_rotary_dim, dims < half_rotary_dim
    partner_dims = tl.where(in_first_half, dims + half_rotary_dim, dims - half_rotary_dim)
    values = tl.load(heads + dims, is_head & (dims < head_dim), 0.0)
    partners = tl.load(heads + partner_dims, is_head & rotates, 0.0)
    if norm_weight is not None:
        inverse_rms = tl.rsqrt(tl.sum(values * values, 1) / head_dim + eps)[:, None]
        values *= inverse_rms * tl.load(norm_weight + dims, dims < head_dim, 0.0)
        partners *= inverse_rms * tl.load(norm_weight + partner_dims, rotates, 0.0)
    if rotary_table is not None:
        angles = rotary_table + positions * 2 * half_rotary_dim + tl.minimum(dims, partner_dims)
        cosines = tl.load(angles, rotates, 1.0)
        sines = tl.load(angles + half_rotary_dim, rotates, 0.0)
        values = values * cosines + partners * tl.where(in_first_half, -sines, sines)
    return values


@triton.jit
def rotate_and_cache(
    qkv: tl.tensor,
    q_norm_weight: tl.tensor,
    k_norm_weight: tl.tensor,
    v_norm_weight: tl.tensor,
    rotary_table: tl.tensor,
    query_scales: tl.tensor,
    positions: tl.tensor,
    slot_mapping: tl.tensor,
    queries: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    num_rows: tl.tensor,
    q_eps: tl.tensor,
    k_eps: tl.tensor,
    v_eps: tl.tensor,
    shares_kv: tl.constexpr,
    num_kv_heads: tl.constexpr,
    queries_per_kv: tl.constexpr,
    padded_queries_per_kv: tl.constexpr,
    head_dim: tl.constexpr,
    padded_head_dim: tl.constexpr,
    half_rotary_dim: tl.constexpr,
    tile_rows: tl.constexpr,
) -> None:
    """One program for each tile of rows and KV head. Each cache is [slot, KV head, dimension]."""
    first_row, kv_head, end_row = tl.program_id(0) * tile_rows, tl.program_id(1), tl.load(num_rows)
    dims = tl.arange(0, padded_head_dim)[None, :]
    query_columns: tl.constexpr = num_kv_heads * queries_per_kv * head_dim
    qkv_columns: tl.constexpr = query_columns + (0 if shares_kv else 2 * num_kv_heads * head_dim)
    dtype: tl.constexpr = key_cache.dtype.element_ty

    index = tl.arange(0, tile_rows * padded_queries_per_kv)[:, None]
    query_rows, own_heads = (
        (first_row + index // padded_queries_per_kv).to(tl.int64),
        index % padded_queries_per_kv,
    )
    is_query = (query_rows < end_row) & (own_heads < queries_per_kv)
    head_starts = (kv_head * queries_per_kv + own_heads) * head_dim
    query_positions = tl.load(positions + query_rows, is_query, 0)
    query = _normalise_and_rotate(
        qkv + query_rows * qkv_columns + head_starts,
        is_query,
        q_norm_weight,
        q_eps,
        rotary_table,
        query_positions,
        head_dim,
        padded_head_dim,
        half_rotary_dim,
    )
    if query_scales is not None:
        query *= tl.load(query_scales + query_positions)
    query_offsets = query_rows * query_columns + head_starts + dims
    tl.store(queries + query_offsets, rounded(query, dtype), is_query & (dims < head_dim))

    if not shares_kv:
        rows = (first_row + tl.arange(0, tile_rows)[:, None]).to(tl.int64)
        is_row = rows < end_row
        row_positions = tl.load(positions + rows, is_row, 0)
        keys = qkv + rows * qkv_columns + query_columns + kv_head * head_dim
        key = _normalise_and_rotate(
            keys,
            is_row,
            k_norm_weight,
            k_eps,
            rotary_table,
            row_positions,
            head_dim,
            padded_head_dim,
            half_rotary_dim,
        )
        value = _normalise_and_rotate(
            keys + num_kv_heads * head_dim,
            is_row,
            v_norm_weight,
            v_eps,
            None,
            None,
            head_dim,
            padded_head_dim,
            0,
        )
        # A masked slot's value is multiplied by zero, and zero times NaN is NaN. So a value that is not
        # finite is stored as zero with an infinite key, which spoils only the rows that may see this token.
        finite = tl.abs(rounded(value, dtype).to(tl.float32)) < float("inf")
        slots = tl.load(slot_mapping + rows, is_row, 0).to(tl.int64)
        cache_offsets, mask = (slots * num_kv_heads + kv_head) * head_dim + dims, is_row & (dims < head_dim)
        tl.store(key_cache + cache_offsets, rounded(tl.where(finite, key, float("inf")), dtype), mask)
        tl.store(value_cache + cache_offsets, rounded(tl.where(finite, value, 0.0), dtype), mask)
