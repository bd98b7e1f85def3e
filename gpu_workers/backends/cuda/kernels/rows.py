"""Norms, and what is done to each number of a row alone."""

import triton
import triton.language as tl

from gpu_workers.backends.cuda.kernels.arithmetic import activate, rounded, sigmoid


@triton.jit
def normalise(
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    output: tl.tensor,
    num_rows: tl.tensor,
    source_stride: tl.tensor,
    residual_stride: tl.tensor,
    eps: tl.tensor,
    runs_per_row: tl.constexpr,
    width: tl.constexpr,
    padded_width: tl.constexpr,
    is_layer_norm: tl.constexpr,
    tile_runs: tl.constexpr,
) -> None:
    """Of each run of `width` columns: a whole row, or a head."""
    runs = tl.program_id(0).to(tl.int64) * tile_runs + tl.arange(0, tile_runs)[:, None]
    rows, within_run = runs // runs_per_row, tl.arange(0, padded_width)[None, :]
    columns = runs % runs_per_row * width + within_run
    mask = (rows < tl.load(num_rows)) & (within_run < width)
    values = tl.load(source + rows * source_stride + columns, mask, 0.0).to(tl.float32)
    if is_layer_norm:
        values = tl.where(mask, values - tl.sum(values, 1)[:, None] / width, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1) / width + eps)[:, None]
    values *= tl.load(weight + within_run, within_run < width, 0.0)
    if bias is not None:
        values += tl.load(bias + within_run, within_run < width, 0.0)
    if residual is not None:
        values += tl.load(residual + rows * residual_stride + columns, mask, 0.0)
    tl.store(output + runs * width + within_run, rounded(values, output.dtype.element_ty), mask)


@triton.jit
def map_rows(
    source: tl.tensor,
    source_rows: tl.tensor,
    gates: tl.tensor,
    residual: tl.tensor,
    output: tl.tensor,
    num_rows: tl.tensor,
    width: tl.tensor,
    source_stride: tl.tensor,
    gates_stride: tl.tensor,
    residual_stride: tl.tensor,
    factor: tl.tensor,
    softcap: tl.tensor,
    activation: tl.constexpr,
    has_one_gate: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    """softcap(source[source_rows] factor) activation(gates) + residual. Any part may be None."""
    rows = tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)[:, None]
    columns = tl.program_id(1) * tile_columns + tl.arange(0, tile_columns)[None, :]
    is_row = rows < tl.load(num_rows)
    mask = is_row & (columns < width)
    read_rows = rows if source_rows is None else tl.load(source_rows + rows, is_row, 0).to(tl.int64)
    values = tl.load(source + read_rows * source_stride + columns, mask, 0.0).to(tl.float32)
    if factor is not None:
        values *= factor
    if softcap is not None:
        values = softcap * (2 * sigmoid(2 * values / softcap) - 1)
    if gates is not None:
        gate_columns = columns * 0 if has_one_gate else columns
        row_gates = tl.load(gates + rows * gates_stride + gate_columns, mask, 0.0)
        values *= activate(row_gates.to(tl.float32), activation)
    if residual is not None:
        values += tl.load(residual + rows * residual_stride + columns, mask, 0.0)
    tl.store(output + rows * width + columns, rounded(values, output.dtype.element_ty), mask)


@triton.jit
def reorder_inputs(
    source: tl.tensor,
    orders: tl.tensor,
    pair_experts: tl.tensor,
    output: tl.tensor,
    num_rows: tl.tensor,
    width: tl.tensor,
    outputs_per_row: tl.constexpr,
    outputs_per_source: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    """For act-order weights. With experts, it gives a row for each pair, in the order of that expert."""
    rows = tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)[:, None]
    columns = tl.program_id(1) * tile_columns + tl.arange(0, tile_columns)[None, :]
    is_row = rows < tl.load(num_rows) * outputs_per_row
    mask = is_row & (columns < width)
    experts = rows * 0 if pair_experts is None else tl.load(pair_experts + rows, is_row, 0)
    inputs = tl.load(orders + experts * width + columns, mask, 0)
    values = tl.load(source + rows // outputs_per_source * width + inputs, mask)
    tl.store(output + rows * width + columns, values, mask)
