"""Launches the kernels that treat each row alone. A tensor may be a view of some columns of another."""

import torch
from triton import cdiv, next_power_of_2

from gpu_workers.backends.cuda.kernels.rows import map_rows, normalise
from gpu_workers.backends.cuda.step_context import StepContext
from gpu_workers.backends.cuda.tilings import NO_FUSION, Tiling, rows_per_program, warps_for
from gpu_workers.layers.operations import Activation, Norm

_MAX_TILE_COLUMNS = 1024


def stride_of(rows: torch.Tensor | None) -> int | None:
    return None if rows is None else rows.stride(0)


def elementwise_tiling(num_rows: int, width: int) -> tuple[tuple[int, int], Tiling]:
    """And its grid."""
    tile_columns = min(_MAX_TILE_COLUMNS, next_power_of_2(max(1, width)))
    tile_rows = rows_per_program(tile_columns)
    grid = cdiv(num_rows, tile_rows), cdiv(width, tile_columns)
    return grid, {"tile_rows": tile_rows, "tile_columns": tile_columns, **NO_FUSION}


def transform(
    step: StepContext,
    source: torch.Tensor,
    output: torch.Tensor,
    *,
    source_rows: torch.Tensor | None = None,
    factor: float | None = None,
    softcap: float | None = None,
    gates: torch.Tensor | None = None,
    activation: Activation = "none",
    residual: torch.Tensor | None = None,
) -> torch.Tensor:
    """Fills `output`, which is contiguous, and returns it."""
    grid, tiling = elementwise_tiling(*output.shape)
    map_rows[grid](
        source=source,
        source_rows=source_rows,
        gates=gates,
        residual=residual,
        output=output,
        num_rows=step.rows.count,
        width=output.shape[1],
        source_stride=source.stride(0),
        gates_stride=stride_of(gates),
        residual_stride=stride_of(residual),
        factor=None if factor is None else float(factor),
        softcap=None if softcap is None else float(softcap),
        activation=activation,
        has_one_gate=gates is not None and gates.shape[1] == 1,
        **tiling,
    )
    return output


def converted(step: StepContext, rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Contiguous, and in `dtype`."""
    if rows.dtype == dtype and rows.stride(0) == rows.shape[1]:
        return rows
    return transform(step, rows, step.empty(*rows.shape, dtype=dtype))


def normalised(
    step: StepContext,
    rows: torch.Tensor,
    norm: Norm,
    dtype: torch.dtype,
    residual: torch.Tensor | None = None,
) -> torch.Tensor:
    output, width = step.empty(*rows.shape, dtype=dtype), len(norm.weight)
    runs_per_row, padded_width = rows.shape[1] // width, next_power_of_2(width)
    tile_runs = rows_per_program(padded_width)
    if runs_per_row:
        normalise[(cdiv(len(rows) * runs_per_row, tile_runs),)](
            source=rows,
            weight=norm.weight,
            bias=norm.bias,
            residual=residual,
            output=output,
            num_rows=step.rows.count,
            source_stride=rows.stride(0),
            residual_stride=stride_of(residual),
            eps=float(norm.eps),
            runs_per_row=runs_per_row,
            width=width,
            padded_width=padded_width,
            is_layer_norm=norm.is_layer_norm,
            tile_runs=tile_runs,
            num_warps=warps_for(padded_width),
            **NO_FUSION,
        )
    return output
