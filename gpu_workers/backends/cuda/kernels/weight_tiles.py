"""Reads a tile of a weight in any form. Quantized weights stay packed in memory, and are widened here."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from gpu_workers.backends.cuda.kernels.arithmetic import rounded

# A quantized weight's rows are padded to this many inputs, which is a whole number of any tile.
INPUT_PADDING = 128
_INPUT_PADDING = tl.constexpr(INPUT_PADDING)


class WeightTensors(NamedTuple):
    """As in GroupedWeight, each is [outputs, ...]. A dense weight has only `codes`."""

    codes: Any
    scales: Any = None
    second_scales: Any = None
    offsets: Any = None
    second_offsets: Any = None
    zero_points: Any = None


class WeightForm(NamedTuple):
    """What a kernel is compiled for."""

    num_inputs: int
    # dense, nibbles, bytes, float16, or e4m3 and e5m2. These are read as bytes, since sm_80 has no FP8.
    codes: str = "dense"
    # The inputs for which each of the tensors with these names has one number.
    scales: int = 0
    second_scales: int = 0
    offsets: int = 0
    second_offsets: int = 0
    zero_points: int = 0
    # The inputs of a tile for which all of them are the same.
    run_size: int = 0
    zero_point: int = 0
    # The 16 entries of a table, as the bytes of two signed integers.
    has_table: bool = False
    table_low: int = 0
    table_high: int = 0


@triton.jit
def _code_values(
    codes: tl.tensor, outputs: tl.tensor, start: tl.tensor, form: tl.constexpr, tile_inputs: tl.constexpr
) -> tl.tensor:
    padded_inputs: tl.constexpr = (form.num_inputs + _INPUT_PADDING - 1) // _INPUT_PADDING * _INPUT_PADDING
    if form.codes == "nibbles":
        columns = start // 2 + tl.arange(0, tile_inputs // 2)[None, :]
        pairs = tl.load(codes + outputs * (padded_inputs // 2) + columns)
        tile = tl.interleave(pairs & 15, pairs >> 4)
    else:
        tile = tl.load(codes + outputs * padded_inputs + start + tl.arange(0, tile_inputs)[None, :])
    if form.codes == "e4m3":
        # In float16's place for each field. That has a larger bias in its exponent.
        bits = tile.to(tl.uint16)
        half = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.uint16)
        values = half.to(tl.float16, bitcast=True).to(tl.float32) * 256
    elif form.codes == "e5m2":
        values = (tile.to(tl.uint16) << 8).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    elif form.codes == "float16":
        values = tile.to(tl.float32)
    else:
        integers = tile.to(tl.int32)
        if form.has_table:
            low, high = tl.full((1, 1), form.table_low, tl.int64), tl.full((1, 1), form.table_high, tl.int64)
            entries = tl.where(integers < 8, low, high) >> ((integers & 7) * 8).to(tl.int64)
            integers = (entries.to(tl.int32) & 255) ^ 128
        # As the low bits of 2**23. A conversion runs at an eighth of the rate of this subtraction.
        biased = (integers | 0x4B000000).to(tl.float32, bitcast=True)
        values = biased - (8388608.0 + (128 if form.has_table else form.zero_point))
    return values


@triton.jit
def _level(
    level: tl.tensor,
    outputs: tl.tensor,
    run_starts: tl.tensor,
    group_size: tl.constexpr,
    num_inputs: tl.constexpr,
) -> tl.tensor:
    """[output, run]."""
    num_groups: tl.constexpr = (num_inputs + group_size - 1) // group_size
    groups = tl.minimum(run_starts // group_size, num_groups - 1)
    return tl.load(level + outputs * num_groups + groups).to(tl.float32)


@triton.jit
def dequantized_tile(
    weight: WeightTensors, outputs: tl.tensor, start: tl.tensor, form: tl.constexpr, tile_inputs: tl.constexpr
) -> tl.tensor:
    """[output, input] in float32. `outputs` is a column of int64."""
    values = _code_values(weight.codes, outputs, start, form, tile_inputs)
    num_runs: tl.constexpr = max(1, tile_inputs // form.run_size)
    runs = start + tl.arange(0, num_runs)[None, :] * form.run_size
    values = tl.reshape(values, (outputs.shape[0], num_runs, tile_inputs // num_runs))
    if form.zero_points:
        values -= _level(weight.zero_points, outputs, runs, form.zero_points, form.num_inputs)[:, :, None]
    if form.scales:
        scales = _level(weight.scales, outputs, runs, form.scales, form.num_inputs)
        if form.second_scales:
            scales *= _level(weight.second_scales, outputs, runs, form.second_scales, form.num_inputs)
        values *= scales[:, :, None]
    if form.offsets:
        offsets = _level(weight.offsets, outputs, runs, form.offsets, form.num_inputs)
        if form.second_offsets:
            offsets *= _level(weight.second_offsets, outputs, runs, form.second_offsets, form.num_inputs)
        values += offsets[:, :, None]
    return tl.reshape(values, (outputs.shape[0], tile_inputs))


@triton.jit
def weight_tile(
    weight: WeightTensors,
    outputs: tl.tensor,
    start: tl.tensor,
    form: tl.constexpr,
    tile_inputs: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """[output, input] in `dtype`. Past the last input it is finite."""
    if form.codes == "dense":
        inputs = start + tl.arange(0, tile_inputs)[None, :]
        if form.num_inputs % tile_inputs == 0:
            tile = tl.load(weight.codes + outputs * form.num_inputs + inputs)
        else:
            tile = tl.load(weight.codes + outputs * form.num_inputs + inputs, inputs < form.num_inputs, 0.0)
        tile = tile.to(dtype)
    else:
        tile = rounded(dequantized_tile(weight, outputs, start, form, tile_inputs), dtype)
    return tile
