"""Matmuls of one weight, or of experts. Tiles divide rows and columns; each sum walks its inputs in order."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from gpu_workers.backends.cuda.kernels.arithmetic import (
    accumulate_dot,
    activate,
    rounded,
    sigmoid,
)
from gpu_workers.backends.cuda.kernels.weight_tiles import WeightTensors, weight_tile

# Programs that run together share this many tiles of rows, which then stay in the L2 cache.
_ROW_TILES_PER_GROUP = tl.constexpr(8)
# More would leave too few registers for what is added to them.
_MAX_SUMS_FINISHED_AT_ONCE = tl.constexpr(64 * 64)


class Projection(NamedTuple):
    weight: WeightTensors
    bias: Any
    # [row, column], of the rows that have an adapter.
    lora_deltas: Any


# Triton 3.6 cannot ask whether a whole tuple is None.
NO_PROJECTION = Projection(WeightTensors(None), None, None)


class Epilogue(NamedTuple):
    """output = scale activation(proj) up + residual. Any part may be None."""

    output: Any
    output_stride: Any
    # The up projection's result, if it was computed apart. Its stride is the output's.
    up_values: Any
    scale: Any
    residual: Any
    residual_stride: Any
    has_adapter: Any
    lora_stride: Any
    swiglu_alpha: Any
    swiglu_limit: Any


@triton.jit
def _add_terms(
    sums: tl.tensor,
    projection: Projection,
    epilogue: Epilogue,
    rows: tl.tensor,
    is_row: tl.tensor,
    columns: tl.tensor,
    weight_rows: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    if projection.bias is not None:
        sums += tl.load(projection.bias + weight_rows)[None, :]
    if projection.lora_deltas is not None:
        has_adapter = tl.load(epilogue.has_adapter + rows, is_row, 0) != 0
        sums += tl.load(
            projection.lora_deltas + rows * epilogue.lora_stride + columns, mask & has_adapter, 0.0
        )
    return sums


@triton.jit
def _finish(
    sums: tl.tensor,
    up_sums: tl.tensor,
    proj: Projection,
    up_proj: Projection,
    epilogue: Epilogue,
    rows: tl.tensor,
    is_row: tl.tensor,
    first_column: tl.tensor,
    first_weight_row: tl.tensor,
    num_outputs: tl.tensor,
    activation: tl.constexpr,
) -> None:
    own_columns = first_column + tl.arange(0, sums.shape[1])
    columns, weight_rows = own_columns[None, :], first_weight_row + tl.minimum(own_columns, num_outputs - 1)
    mask, offsets = is_row & (columns < num_outputs), rows * epilogue.output_stride + columns
    sums = activate(_add_terms(sums, proj, epilogue, rows, is_row, columns, weight_rows, mask), activation)
    if up_proj.weight.codes is not None:
        up_sums = _add_terms(up_sums, up_proj, epilogue, rows, is_row, columns, weight_rows, mask)
    if epilogue.up_values is not None:
        up_sums = tl.load(epilogue.up_values + offsets, mask, 0.0)
    if epilogue.swiglu_limit is not None:
        # Written so that NaN stays.
        limit = epilogue.swiglu_limit
        sums = tl.where(sums > limit, limit, sums)
        sums *= sigmoid(epilogue.swiglu_alpha * sums)
        up_sums = tl.where(up_sums > limit, limit, tl.where(up_sums < -limit, -limit, up_sums)) + 1
    if up_proj.weight.codes is not None or epilogue.up_values is not None:
        sums *= up_sums
    if epilogue.scale is not None:
        sums *= epilogue.scale
    if epilogue.residual is not None:
        sums += tl.load(epilogue.residual + rows * epilogue.residual_stride + columns, mask, 0.0)
    tl.store(epilogue.output + offsets, rounded(sums, epilogue.output.dtype.element_ty), mask)


@triton.jit
def _halves(sums: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    left, right = tl.split(tl.permute(tl.reshape(sums, (sums.shape[0], 2, sums.shape[1] // 2)), (0, 2, 1)))
    return left, right


@triton.jit
def _quarters(sums: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Of its columns. Finishing them in turn takes far fewer registers than all at once."""
    left, right = _halves(sums)
    first, second = _halves(left)
    third, fourth = _halves(right)
    return first, second, third, fourth


@triton.jit
def _compute_tile(
    source_rows: tl.tensor,
    proj: Projection,
    up_proj: Projection,
    epilogue: Epilogue,
    rows: tl.tensor,
    is_row: tl.tensor,
    first_column: tl.tensor,
    first_weight_row: tl.tensor,
    num_outputs: tl.tensor,
    form: tl.constexpr,
    activation: tl.constexpr,
    tile_columns: tl.constexpr,
    tile_inputs: tl.constexpr,
    has_wgmma: tl.constexpr,
) -> None:
    """`source_rows`, `rows` and `is_row` are columns: where each row is read, where it goes, and if it is."""
    dtype: tl.constexpr = source_rows.dtype.element_ty
    own_columns = first_column + tl.arange(0, tile_columns)
    weight_rows = (first_weight_row + tl.minimum(own_columns, num_outputs - 1)).to(tl.int64)
    sums = tl.zeros((rows.shape[0], tile_columns), tl.float32)
    up_sums = tl.zeros((rows.shape[0], tile_columns), tl.float32)
    # Unless the bound is a constant, ptxas may serialize the wgmma pipeline. Without wgmma, it would unroll
    # a short loop until that spills, so there the bound is hidden: the minimum is 0.
    for start in range(0, form.num_inputs + (0 if has_wgmma else tl.minimum(num_outputs, 0)), tile_inputs):
        inputs = start + tl.arange(0, tile_inputs)[None, :]
        is_input = is_row if form.num_inputs % tile_inputs == 0 else is_row & (inputs < form.num_inputs)
        left = tl.load(source_rows + inputs, is_input, 0.0)
        right = weight_tile(proj.weight, weight_rows[:, None], start, form, tile_inputs, dtype)
        sums = accumulate_dot(sums, left, tl.trans(right))
        if up_proj.weight.codes is not None:
            right = weight_tile(up_proj.weight, weight_rows[:, None], start, form, tile_inputs, dtype)
            up_sums = accumulate_dot(up_sums, left, tl.trans(right))

    if (
        tile_columns * (1 if up_proj.weight.codes is None else 2) * rows.shape[0]
        <= _MAX_SUMS_FINISHED_AT_ONCE
    ):
        _finish(
            sums,
            up_sums,
            proj,
            up_proj,
            epilogue,
            rows,
            is_row,
            first_column,
            first_weight_row,
            num_outputs,
            activation,
        )
    else:
        quarters, up_quarters = _quarters(sums), _quarters(up_sums)
        for part in tl.static_range(4):
            _finish(
                quarters[part],
                up_quarters[part],
                proj,
                up_proj,
                epilogue,
                rows,
                is_row,
                first_column + part * (tile_columns // 4),
                first_weight_row,
                num_outputs,
                activation,
            )


@triton.jit
def fused_matmul(
    source: tl.tensor,
    proj: Projection,
    up_proj: Projection,
    epilogue: Epilogue,
    num_rows: tl.tensor,
    num_outputs: tl.tensor,
    form: tl.constexpr,
    activation: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
    tile_inputs: tl.constexpr,
    has_wgmma: tl.constexpr,
) -> None:
    """One program for each tile of the output."""
    num_column_tiles = tl.cdiv(num_outputs, tile_columns)
    group = tl.program_id(0) // (_ROW_TILES_PER_GROUP * num_column_tiles)
    within_group = tl.program_id(0) % (_ROW_TILES_PER_GROUP * num_column_tiles)
    row_tiles_left = tl.num_programs(0) // num_column_tiles - group * _ROW_TILES_PER_GROUP
    group_size = tl.minimum(row_tiles_left, _ROW_TILES_PER_GROUP)
    first_row = (group * _ROW_TILES_PER_GROUP + within_group % group_size) * tile_rows
    end_row = tl.load(num_rows)
    if first_row >= end_row:
        return
    rows = (first_row + tl.arange(0, tile_rows)[:, None]).to(tl.int64)
    _compute_tile(
        source + rows * form.num_inputs,
        proj,
        up_proj,
        epilogue,
        rows,
        rows < end_row,
        within_group // group_size * tile_columns,
        0,
        num_outputs,
        form,
        activation,
        tile_columns,
        tile_inputs,
        has_wgmma,
    )


@triton.jit(do_not_specialize=["max_pairs_per_expert"])
def expert_matmul(
    source: tl.tensor,
    proj: Projection,
    up_proj: Projection,
    epilogue: Epilogue,
    expert_counts: tl.tensor,
    expert_pairs: tl.tensor,
    max_pairs_per_expert: tl.tensor,
    num_outputs: tl.tensor,
    num_experts: tl.constexpr,
    padded_experts: tl.constexpr,
    pairs_per_source: tl.constexpr,
    form: tl.constexpr,
    activation: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
    tile_inputs: tl.constexpr,
    has_wgmma: tl.constexpr,
) -> None:
    """A tile's rows are pairs of one expert. No row's bits depend on which others those are."""
    experts = tl.arange(0, padded_experts)
    num_tiles = tl.cdiv(tl.load(expert_counts + experts, experts < num_experts, 0), tile_rows)
    is_earlier = tl.cumsum(num_tiles) <= tl.program_id(1)
    expert = tl.sum(is_earlier.to(tl.int32))
    if expert >= num_experts:
        return
    places = (tl.program_id(1) - tl.sum(tl.where(is_earlier, num_tiles, 0))) * tile_rows
    places += tl.arange(0, tile_rows)[:, None]
    is_pair = places < tl.load(expert_counts + expert)
    pairs = tl.load(expert_pairs + expert * max_pairs_per_expert + places, is_pair, 0).to(tl.int64)
    _compute_tile(
        source + pairs // pairs_per_source * form.num_inputs,
        proj,
        up_proj,
        epilogue,
        pairs,
        is_pair,
        tl.program_id(0) * tile_columns,
        expert * num_outputs,
        num_outputs,
        form,
        activation,
        tile_columns,
        tile_inputs,
        has_wgmma,
    )
