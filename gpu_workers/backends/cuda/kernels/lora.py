"""What adapters add to a matmul or an embedding. A tile is up to 16 rows that have the same adapter.

An adapter is one buffer. It begins with SITE_FIELDS for each site, so one launch serves any mix of adapters.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from gpu_workers.backends.cuda.kernels.arithmetic import accumulate_dot, only_if, rounded

# As int64. The last four are offsets in bytes. `a` is [rank, input] with each module's ranks in turn, or
# [entry, rank] for an embedding. `b` is [output, b_width], and `first_ranks` says where in `a` each
# output's begin.
SITE_FIELDS = ("num_ranks", "b_width", "a", "b", "scales", "first_ranks")
# As int64.
TILE_FIELDS = ("adapter_address", "first_place", "num_rows")
TILE_ROWS = 16
# Each module's ranks are padded to this, so its sums are the same whichever modules are beside it.
TILE_RANKS = 16
# The inputs are summed in fixed segments, so that one row gives more than one program work.
SEGMENT_INPUTS = 1024
NO_RANK = 1 << 30

_SITE_SIZE = tl.constexpr(len(SITE_FIELDS))
_TILE_SIZE = tl.constexpr(len(TILE_FIELDS))
_TILE_ROWS = tl.constexpr(TILE_ROWS)
_TILE_RANKS = tl.constexpr(TILE_RANKS)
_TILE_INPUTS = tl.constexpr(128)
_SEGMENT_INPUTS = tl.constexpr(SEGMENT_INPUTS)
_NO_RANK = tl.constexpr(NO_RANK)


class LoraTiles(NamedTuple):
    count: Any
    tiles: Any
    # The rows that have an adapter, sorted by adapter.
    sorted_rows: Any


@triton.jit
def _open_tile(tiles: LoraTiles, index: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its adapter's address; and as columns, its rows and whether each is one."""
    tile, places = tiles.tiles + index * _TILE_SIZE, tl.arange(0, _TILE_ROWS)[:, None]
    is_row = places < tl.load(tile + 2)
    rows = tl.load(tiles.sorted_rows + tl.load(tile + 1) + places, is_row, 0)
    return tl.load(tile), rows.to(tl.int64), is_row


@triton.jit
def _field(adapter: tl.tensor, site: tl.tensor, field: tl.constexpr) -> tl.tensor:
    return tl.load(adapter.to(tl.pointer_type(tl.int64)) + site * _SITE_SIZE + field)


@triton.jit
def _array(adapter: tl.tensor, site: tl.tensor, field: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    return tl.multiple_of((adapter + _field(adapter, site, field)).to(tl.pointer_type(dtype)), 16)


@triton.jit(do_not_specialize=["site"])
def lora_shrink(
    source: tl.tensor,
    tiles: LoraTiles,
    partials: tl.tensor,
    site: tl.tensor,
    max_ranks: tl.tensor,
    num_inputs: tl.constexpr,
) -> None:
    """`partials` is [row, segment, rank]. Programs take every so many tiles and ranks, of one segment."""
    segment, num_segments = tl.program_id(2), tl.num_programs(2)
    for index in range(tl.program_id(0), tl.load(tiles.count), tl.num_programs(0)):
        adapter, rows, is_row = _open_tile(tiles, index)
        a = _array(adapter, site, 2, source.dtype.element_ty)
        num_ranks = _field(adapter, site, 0).to(tl.int32)
        for first_rank in range(tl.program_id(1) * _TILE_RANKS, num_ranks, tl.num_programs(1) * _TILE_RANKS):
            ranks = first_rank + tl.arange(0, _TILE_RANKS)
            sums = tl.zeros((_TILE_ROWS, _TILE_RANKS), tl.float32)
            for start in range(0, min(num_inputs, _SEGMENT_INPUTS), _TILE_INPUTS):
                inputs = segment * _SEGMENT_INPUTS + start + tl.arange(0, _TILE_INPUTS)[None, :]
                left = tl.load(source + rows * num_inputs + inputs, is_row & (inputs < num_inputs), 0.0)
                right = tl.load(a + ranks[:, None] * num_inputs + inputs, inputs < num_inputs, 0.0)
                sums = accumulate_dot(sums, left, tl.trans(right))
            tl.store(partials + (rows * num_segments + segment) * max_ranks + ranks[None, :], sums, is_row)


@triton.jit(do_not_specialize=["site"])
def lora_look_up(
    indices: tl.tensor,
    tiles: LoraTiles,
    partials: tl.tensor,
    site: tl.tensor,
    max_ranks: tl.tensor,
    first_entry: tl.tensor,
    num_entries: tl.tensor,
    dtype: tl.constexpr,
) -> None:
    """In place of `lora_shrink`, for an embedding."""
    for index in range(tl.program_id(0), tl.load(tiles.count), tl.num_programs(0)):
        adapter, rows, is_row = _open_tile(tiles, index)
        entries = tl.load(indices + rows, is_row, -1).to(tl.int64) - first_entry
        a, num_ranks = _array(adapter, site, 2, dtype), _field(adapter, site, 0).to(tl.int32)
        for first_rank in range(0, num_ranks, _TILE_RANKS):
            ranks = first_rank + tl.arange(0, _TILE_RANKS)[None, :]
            values = tl.load(a + entries * num_ranks + ranks, (entries >= 0) & (entries < num_entries), 0.0)
            tl.store(partials + rows * max_ranks + ranks, values.to(tl.float32), is_row)


@triton.jit(do_not_specialize=["site"])
def lora_expand(
    partials: tl.tensor,
    tiles: LoraTiles,
    deltas: tl.tensor,
    site: tl.tensor,
    max_ranks: tl.tensor,
    num_outputs: tl.tensor,
    num_segments: tl.constexpr,
    dtype: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    """Writes zeros where an adapter has nothing, and leaves rows with no adapter alone."""
    columns = tl.program_id(1) * tile_columns + tl.arange(0, tile_columns)
    for index in range(tl.program_id(0), tl.load(tiles.count), tl.num_programs(0)):
        adapter, rows, is_row = _open_tile(tiles, index)
        num_ranks = _field(adapter, site, 0).to(tl.int32)
        b_width = _field(adapter, site, 1).to(tl.int32) // _TILE_RANKS * _TILE_RANKS
        b, scales = _array(adapter, site, 3, dtype), _array(adapter, site, 4, tl.float32)
        is_column = only_if(columns < num_outputs, num_ranks > 0)
        first_ranks = tl.load(_array(adapter, site, 5, tl.int32) + columns, is_column, _NO_RANK)
        end_rank = tl.minimum(tl.max(tl.where(first_ranks < _NO_RANK, first_ranks + b_width, 0)), num_ranks)
        sums = tl.zeros((_TILE_ROWS, tile_columns), tl.float32)
        for first_rank in range(tl.min(first_ranks), end_rank, _TILE_RANKS):
            ranks = first_rank + tl.arange(0, _TILE_RANKS)[None, :]
            shrunk = tl.zeros((_TILE_ROWS, _TILE_RANKS), tl.float32)
            for segment in tl.range(num_segments, loop_unroll_factor=4):
                shrunk += tl.load(partials + (rows * num_segments + segment) * max_ranks + ranks, is_row, 0.0)
            places = ((first_rank - first_ranks) // _TILE_RANKS * _TILE_RANKS)[:, None]
            b_offsets = columns[:, None] * b_width + places + tl.arange(0, _TILE_RANKS)[None, :]
            right = tl.load(b + b_offsets, (places >= 0) & (places < b_width), 0.0)
            sums = accumulate_dot(sums, rounded(shrunk * tl.load(scales + ranks), dtype), tl.trans(right))
        tl.store(
            deltas + rows * num_outputs + columns[None, :], sums, is_row & (columns < num_outputs)[None, :]
        )
