"""What several kernels compute alike."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_INTERPRETED_DOT_INPUTS = tl.constexpr(64)


@triton.jit
def accumulate_dot(sums: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Tensor cores add a few inputs at a time and in order, so the depth of a tile changes no bit."""
    if INTERPRETED:
        # The interpreter's dot is wrong in bf16, and in float32 is NumPy's, which is not batch-invariant.
        wide_left, wide_right = left.to(tl.float32).to(tl.float64), right.to(tl.float32).to(tl.float64)
        if left.shape[1] <= _INTERPRETED_DOT_INPUTS:
            sums += tl.dot(wide_left, wide_right, out_dtype=tl.float64).to(tl.float32)
        else:
            for start in tl.static_range(0, left.shape[1], _INTERPRETED_DOT_INPUTS):
                inputs = tl.arange(0, left.shape[1])[None, :] - start
                piece = tl.where((inputs >= 0) & (inputs < _INTERPRETED_DOT_INPUTS), wide_left, 0.0)
                sums += tl.dot(piece, wide_right, out_dtype=tl.float64).to(tl.float32)
    else:
        sums = tl.dot(left, right, sums)
    return sums


@triton.jit
def rounded(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """From float32, to the nearest."""
    if INTERPRETED and dtype == tl.bfloat16:
        # The interpreter would cut the low bits off.
        bits = values.to(tl.uint32, bitcast=True)
        nearest = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.uint16)
        result = tl.where(values == values, nearest, 0x7FC0).to(tl.uint16).to(dtype, bitcast=True)
    else:
        result = values.to(dtype)
    return result


@triton.jit
def only_if(mask: tl.tensor, condition: tl.tensor) -> tl.tensor:
    """`mask & condition` for a scalar condition, which the interpreter would turn into integers."""
    return tl.where(condition, mask, False) if INTERPRETED else mask & condition


@triton.jit
def sigmoid(values: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-values))


@triton.jit
def activate(values: tl.tensor, activation: tl.constexpr) -> tl.tensor:
    if activation == "silu":
        values *= sigmoid(values)
    elif activation == "gelu_tanh":
        values *= sigmoid(1.5957691216 * (values + 0.044715 * values * values * values))
    elif activation == "sigmoid":
        values = sigmoid(values)
    else:
        tl.static_assert(activation == "none")
    return values
