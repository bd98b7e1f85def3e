"""Norms and products. Tiles divide rows and columns; every sum walks its inputs in the same steps."""

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_INPUTS_PER_STEP = tl.constexpr(64)
# Where the tiling changes. The interpreter is slow, so there every tiling is reached with few rows.
FEW_ROWS, SOME_ROWS = (4, 12) if _INTERPRETED else (64, 256)


def tiling(rows: int, gated: bool) -> dict[str, int]:
    """Few rows get narrow tiles, so that every multiprocessor helps to read the weights.

    Never under 64 rows: Hopper would switch to another instruction, which may round differently.
    """
    if rows <= FEW_ROWS:
        return {"tile_rows": 64, "tile_columns": 32, "num_warps": 4, "num_stages": 5}
    if rows <= SOME_ROWS:
        return {"tile_rows": 64, "tile_columns": 64, "num_warps": 4, "num_stages": 4}
    return {"tile_rows": 128, "tile_columns": 64 if gated else 128, "num_warps": 8, "num_stages": 3}


@triton.jit
def add_product(sums: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    if _INTERPRETED:
        # Its dot is wrong in bf16, and in float32 is NumPy's, which rounds a row by its place in the tile.
        wide_left, wide_right = left.to(tl.float32).to(tl.float64), right.to(tl.float32).to(tl.float64)
        sums += tl.dot(wide_left, wide_right, out_dtype=tl.float64).to(tl.float32)
    else:
        sums = tl.dot(left, right, sums)
    return sums


@triton.jit
def normalise(
    source: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    target: tl.tensor,
    width: tl.tensor,
    epsilon: tl.tensor,
    centred: tl.constexpr,
    padded_width: tl.constexpr,
) -> None:
    """One program a row. It also rounds the row to what the product reads."""
    columns = tl.arange(0, padded_width)
    inside, places = columns < width, tl.program_id(0) * width + columns
    row = tl.load(source + places, inside, 0.0)
    if centred:
        row = tl.where(inside, row - tl.sum(row) / width, 0.0)
    row = row * tl.rsqrt(tl.sum(row * row) / width + epsilon) * tl.load(scale + columns, inside, 0.0)
    if shift is not None:
        row += tl.load(shift + columns, inside, 0.0)
    tl.store(target + places, row.to(target.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["row_count"])
def multiply(
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    multiplier: tl.tensor,
    multiplier_bias: tl.tensor,
    residual: tl.tensor,
    target: tl.tensor,
    row_count: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    activation: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    """activation(source @ weight + bias) * (source @ multiplier + multiplier_bias) + residual."""
    rows = tl.program_id(0) * tile_rows + tl.arange(0, tile_rows)[:, None]
    columns = tl.program_id(1) * tile_columns + tl.arange(0, tile_columns)[None, :]
    inner = tl.arange(0, _INPUTS_PER_STEP)
    left_places = rows * inputs + inner[None, :]
    right_places = columns.to(tl.int64) * inputs + inner[:, None]
    sums = tl.zeros((tile_rows, tile_columns), tl.float32)
    factors = tl.zeros((tile_rows, tile_columns), tl.float32)
    for start in range(0, inputs, _INPUTS_PER_STEP):
        left = tl.load(
            source + left_places + start, (rows < row_count) & (inner[None, :] < inputs - start), 0.0
        )
        known = (columns < outputs) & (inner[:, None] < inputs - start)
        sums = add_product(sums, left, tl.load(weight + right_places + start, known, 0.0))
        if multiplier is not None:
            factors = add_product(factors, left, tl.load(multiplier + right_places + start, known, 0.0))

    if bias is not None:
        sums += tl.load(bias + columns, columns < outputs, 0.0)
    if activation == "silu":
        sums *= tl.sigmoid(sums)
    if activation == "gelu_tanh":
        sums *= tl.sigmoid(1.5957691216 * (sums + 0.044715 * sums * sums * sums))
    if multiplier_bias is not None:
        factors += tl.load(multiplier_bias + columns, columns < outputs, 0.0)
    if multiplier is not None:
        sums *= factors
    places, inside = rows * outputs + columns, (rows < row_count) & (columns < outputs)
    if residual is not None:
        sums += tl.load(residual + places, inside, 0.0)
    tl.store(target + places, sums.to(target.dtype.element_ty), inside)
