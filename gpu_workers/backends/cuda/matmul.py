"""Norms and matmuls. Tiles divide rows and columns; every sum walks its inputs in the same order."""

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_TILE_INPUTS = tl.constexpr(64)
# The most rows for each tiling. The interpreter is slow, so there every tiling is reached with few rows.
SMALL_TILING_ROWS, MEDIUM_TILING_ROWS = (4, 12) if _INTERPRETED else (64, 256)


def choose_tiling(num_rows: int, gated: bool) -> dict[str, int]:
    """Few rows get narrow tiles, so that every multiprocessor helps to read the weights.

    Never under 64 rows: Hopper would switch to another instruction, which may round differently.
    """
    if num_rows <= SMALL_TILING_ROWS:
        return {"tile_rows": 64, "tile_columns": 32, "num_warps": 4, "num_stages": 5}
    if num_rows <= MEDIUM_TILING_ROWS:
        return {"tile_rows": 64, "tile_columns": 64, "num_warps": 4, "num_stages": 4}
    return {"tile_rows": 128, "tile_columns": 64 if gated else 128, "num_warps": 8, "num_stages": 3}


@triton.jit
def accumulate_dot(sums: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    if _INTERPRETED:
        # The interpreter's dot is wrong in bf16, and in float32 is NumPy's, which is not batch-invariant.
        wide_left, wide_right = left.to(tl.float32).to(tl.float64), right.to(tl.float32).to(tl.float64)
        sums += tl.dot(wide_left, wide_right, out_dtype=tl.float64).to(tl.float32)
    else:
        sums = tl.dot(left, right, sums)
    return sums


@triton.jit
def normalise(
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    is_layer_norm: tl.constexpr,
    padded_width: tl.constexpr,
) -> None:
    """One program a row. It also rounds the row to the type that the matmul reads."""
    columns = tl.arange(0, padded_width)
    mask = columns < width
    offsets = tl.program_id(0) * width + columns
    row = tl.load(source + offsets, mask, 0.0)
    if is_layer_norm:
        row = tl.where(mask, row - tl.sum(row) / width, 0.0)
    row = row * tl.rsqrt(tl.sum(row * row) / width + eps) * tl.load(weight + columns, mask, 0.0)
    if bias is not None:
        row += tl.load(bias + columns, mask, 0.0)
    tl.store(output + offsets, row.to(output.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["num_rows"])
def fused_matmul(
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    up_weight: tl.tensor,
    up_bias: tl.tensor,
    residual: tl.tensor,
    output: tl.tensor,
    num_rows: tl.tensor,
    num_inputs: tl.tensor,
    num_outputs: tl.tensor,
    activation: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    """activation(source @ weight + bias) * (source @ up_weight + up_bias) + residual."""
    rows = tl.program_id(0) * tile_rows + tl.arange(0, tile_rows)[:, None]
    columns = tl.program_id(1) * tile_columns + tl.arange(0, tile_columns)[None, :]
    inner = tl.arange(0, _TILE_INPUTS)
    source_offsets = rows * num_inputs + inner[None, :]
    weight_offsets = columns.to(tl.int64) * num_inputs + inner[:, None]
    sums = tl.zeros((tile_rows, tile_columns), tl.float32)
    up_sums = tl.zeros((tile_rows, tile_columns), tl.float32)
    for start in range(0, num_inputs, _TILE_INPUTS):
        left = tl.load(
            source + source_offsets + start, (rows < num_rows) & (inner[None, :] < num_inputs - start), 0.0
        )
        weight_mask = (columns < num_outputs) & (inner[:, None] < num_inputs - start)
        sums = accumulate_dot(sums, left, tl.load(weight + weight_offsets + start, weight_mask, 0.0))
        if up_weight is not None:
            up_sums = accumulate_dot(
                up_sums, left, tl.load(up_weight + weight_offsets + start, weight_mask, 0.0)
            )

    if bias is not None:
        sums += tl.load(bias + columns, columns < num_outputs, 0.0)
    if activation == "silu":
        sums *= tl.sigmoid(sums)
    if activation == "gelu_tanh":
        sums *= tl.sigmoid(1.5957691216 * (sums + 0.044715 * sums * sums * sums))
    if up_bias is not None:
        up_sums += tl.load(up_bias + columns, columns < num_outputs, 0.0)
    if up_weight is not None:
        sums *= up_sums
    offsets = rows * num_outputs + columns
    mask = (rows < num_rows) & (columns < num_outputs)
    if residual is not None:
        sums += tl.load(residual + offsets, mask, 0.0)
    tl.store(output + offsets, sums.to(output.dtype.element_ty), mask)
