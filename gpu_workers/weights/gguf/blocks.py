"""Unpacks ggml's block types. It only moves bits, so nothing is lost and nothing depends on the processor."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType
from numpy.typing import NDArray

from gpu_workers.layers.grouped_weight import GroupedWeight, PerGroup
from gpu_workers.layers.weight import UniformWeight

Bytes = NDArray[np.uint8]

_IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# Twice the values of e2m1, which makes them integers. Their scales are halved.
_FP4_VALUES = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_E4M3_NAN = 0x7F


def decode(ggml_type: GGMLQuantizationType, rows: Bytes) -> UniformWeight:
    """`rows` is [outputs, bytes]. The result of a float type shares its memory."""
    if ggml_type in _FLOAT_TYPES:
        values = _as_type(rows, _FLOAT_TYPES[ggml_type])
        return GroupedWeight(values, bits=16) if values.dtype == torch.float16 else values
    return _DECODERS[ggml_type](_Blocks(ggml_type, rows))


def can_decode(ggml_type: GGMLQuantizationType) -> bool:
    return ggml_type in _FLOAT_TYPES or ggml_type in _DECODERS


def type_names() -> list[str]:
    return [ggml_type.name for ggml_type in (*_FLOAT_TYPES, *_DECODERS)]


class _Blocks:
    def __init__(self, ggml_type: GGMLQuantizationType, rows: Bytes) -> None:
        self._block_size, block_bytes = GGML_QUANT_SIZES[ggml_type]
        self.num_rows, self._per_row = len(rows), rows.shape[1] // block_bytes
        self.num_inputs = self._per_row * self._block_size
        self._bytes = rows.reshape(self.num_rows * self._per_row, block_bytes)

    def fields(self, *sizes: int) -> list[Bytes]:
        """Each is [blocks, bytes], in memory of its own."""
        assert sum(sizes) == self._bytes.shape[1]
        fields = []
        for index, size in enumerate(sizes):
            start = sum(sizes[:index])
            # NumPy copies one wide element much faster than a short row of bytes.
            fields.append(self._bytes[:, start : start + size].view(f"V{size}").copy().view(np.uint8))
        return fields

    def rows(self, values: NDArray[Any], dtype: torch.dtype = torch.uint8) -> torch.Tensor:
        """Turns [blocks, n] into [outputs, blocks * n], and takes its bytes as `dtype`."""
        return _as_type(values.reshape(self.num_rows, self._per_row * values.shape[1]), dtype)

    def level(self, values: NDArray[Any], dtype: torch.dtype = torch.uint8) -> PerGroup:
        groups_per_block = values.shape[1] * values.itemsize // dtype.itemsize
        return PerGroup(self.rows(values, dtype), self._block_size // groups_per_block)

    def half(self, values: Bytes) -> PerGroup:
        return self.level(values, torch.float16)

    def negated_half(self, values: Bytes) -> PerGroup:
        return self.level(values.view(np.uint16) ^ np.uint16(0x8000), torch.float16)


def _as_type(values: NDArray[Any], dtype: torch.dtype) -> torch.Tensor:
    if not values.size:
        return torch.empty(len(values), values.shape[1] * values.itemsize // dtype.itemsize, dtype=dtype)
    return torch.from_numpy(values.view(np.uint8).reshape(-1)).view(dtype).view(len(values), -1)


def _unpack(packed: Bytes, bits: int, run: int) -> Bytes:
    """Each `run` bytes hold `run` values in their lowest bits, the next `run` above those, and so on."""
    num_planes, run_type = 8 // bits, np.dtype(f"V{run}")
    flat = packed.reshape(-1)
    runs = np.empty((len(flat) // run, num_planes), run_type)
    for plane in range(num_planes):
        runs[:, plane] = ((flat >> np.uint8(plane * bits)) & np.uint8(2**bits - 1)).view(run_type)
    return runs.view(np.uint8).reshape(len(packed), packed.shape[1] * num_planes)


def _join(low: Bytes, high: Bytes, low_bits: int) -> Bytes:
    joined: Bytes = low | high * np.uint8(2**low_bits)
    return joined


def _five_bit_codes(low: Bytes, high: Bytes) -> Bytes:
    fifth_bits = np.unpackbits(high.reshape(-1), bitorder="little").reshape(len(high), 32)
    return _join(_unpack(low, 4, 16), fifth_bits, 4)


def _q4_0(blocks: _Blocks) -> GroupedWeight:
    scale, codes = blocks.fields(2, 16)
    return GroupedWeight(blocks.rows(_unpack(codes, 4, 16)), 4, (blocks.half(scale),), zero_point=8)


def _q4_1(blocks: _Blocks) -> GroupedWeight:
    scale, offset, codes = blocks.fields(2, 2, 16)
    return GroupedWeight(blocks.rows(_unpack(codes, 4, 16)), 4, (blocks.half(scale),), (blocks.half(offset),))


def _q5_0(blocks: _Blocks) -> GroupedWeight:
    scale, high, low = blocks.fields(2, 4, 16)
    return GroupedWeight(blocks.rows(_five_bit_codes(low, high)), 5, (blocks.half(scale),), zero_point=16)


def _q5_1(blocks: _Blocks) -> GroupedWeight:
    scale, offset, high, low = blocks.fields(2, 2, 4, 16)
    codes = blocks.rows(_five_bit_codes(low, high))
    return GroupedWeight(codes, 5, (blocks.half(scale),), (blocks.half(offset),))


def _q8_0(blocks: _Blocks) -> GroupedWeight:
    scale, signed = blocks.fields(2, 32)
    return GroupedWeight(blocks.rows(signed ^ np.uint8(128)), 8, (blocks.half(scale),), zero_point=128)


def _q2_k(blocks: _Blocks) -> GroupedWeight:
    factors, codes, scale, minimum = blocks.fields(16, 64, 2, 2)
    return GroupedWeight(
        codes=blocks.rows(_unpack(codes, 2, 32)),
        bits=2,
        scales=(blocks.half(scale), blocks.level(factors & np.uint8(15))),
        offsets=(blocks.negated_half(minimum), blocks.level(factors >> np.uint8(4))),
    )


def _q3_k(blocks: _Blocks) -> GroupedWeight:
    high, low, factors_low, factors_high, scale = blocks.fields(32, 64, 8, 4, 2)
    factors = _join(_unpack(factors_low, 4, 8), _unpack(factors_high, 2, 4), 4)
    return GroupedWeight(
        codes=blocks.rows(_join(_unpack(low, 2, 32), _unpack(high, 1, 32), 2)),
        bits=3,
        scales=(blocks.half(scale), blocks.level(factors - np.uint8(32), torch.int8)),
        zero_point=4,
    )


def _q4_k(blocks: _Blocks) -> GroupedWeight:
    *factors, codes = blocks.fields(2, 2, 4, 4, 4, 128)
    return GroupedWeight(blocks.rows(_unpack(codes, 4, 32)), 4, *_scales_and_minimums(blocks, factors))


def _q5_k(blocks: _Blocks) -> GroupedWeight:
    *factors, high, low = blocks.fields(2, 2, 4, 4, 4, 32, 128)
    codes = _join(_unpack(low, 4, 32), _unpack(high, 1, 32), 4)
    return GroupedWeight(blocks.rows(codes), 5, *_scales_and_minimums(blocks, factors))


def _scales_and_minimums(
    blocks: _Blocks, fields: list[Bytes]
) -> tuple[tuple[PerGroup, ...], tuple[PerGroup, ...]]:
    """Eight of each, in 6 bits. The first four have a byte each, whose top bits belong to the last four."""
    scale, minimum, scale_bytes, minimum_bytes, nibbles = fields

    def factors(own_bytes: Bytes, low_nibbles: Bytes) -> PerGroup:
        halves = own_bytes & np.uint8(63), _join(low_nibbles, own_bytes >> np.uint8(6), 4)
        return blocks.level(np.concatenate([half.view(np.uint32) for half in halves], axis=1))

    return (
        (blocks.half(scale), factors(scale_bytes, nibbles & np.uint8(15))),
        (blocks.negated_half(minimum), factors(minimum_bytes, nibbles >> np.uint8(4))),
    )


def _q6_k(blocks: _Blocks) -> GroupedWeight:
    low, high, factors, scale = blocks.fields(128, 64, 16, 2)
    return GroupedWeight(
        codes=blocks.rows(_join(_unpack(low, 4, 64), _unpack(high, 2, 32), 4)),
        bits=6,
        scales=(blocks.half(scale), blocks.level(factors, torch.int8)),
        zero_point=32,
    )


def _iq4_nl(blocks: _Blocks) -> GroupedWeight:
    scale, codes = blocks.fields(2, 16)
    return GroupedWeight(blocks.rows(_unpack(codes, 4, 16)), 4, (blocks.half(scale),), table=_IQ4_VALUES)


def _iq4_xs(blocks: _Blocks) -> GroupedWeight:
    scale, factors_high, factors_low, codes = blocks.fields(2, 2, 4, 128)
    factors = _join(_unpack(factors_low, 4, 1), _unpack(factors_high, 2, 1), 4)
    scales = blocks.half(scale), blocks.level(factors - np.uint8(32), torch.int8)
    return GroupedWeight(blocks.rows(_unpack(codes, 4, 16)), 4, scales, table=_IQ4_VALUES)


def _mxfp4(blocks: _Blocks) -> GroupedWeight:
    exponent_bytes, codes = blocks.fields(1, 16)
    exponents = exponent_bytes.astype(np.uint16)
    # The bits of 2 ** (exponent - 128) in bfloat16, in which the lowest two are subnormal.
    scale_bits = np.where(exponents < 2, (exponents + 1) * 32, (exponents - 1) * 128).astype(np.uint16)
    scales = (blocks.level(scale_bits, torch.bfloat16),)
    return GroupedWeight(blocks.rows(_unpack(codes, 4, 16)), 4, scales, table=_FP4_VALUES)


def _nvfp4(blocks: _Blocks) -> GroupedWeight:
    """The first level is for the whole row. The file may have a scale for the tensor, which goes there."""
    factors, codes = blocks.fields(4, 32)
    factors &= np.uint8(0x7F)
    factors[factors == _E4M3_NAN] = 0
    halving = PerGroup(torch.full((blocks.num_rows, 1), 0.5), blocks.num_inputs)
    scales = halving, blocks.level(factors, torch.float8_e4m3fn)
    return GroupedWeight(blocks.rows(_unpack(codes, 4, 8)), 4, scales, table=_FP4_VALUES)


_FLOAT_TYPES = {
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
}
_DECODERS: dict[GGMLQuantizationType, Callable[[_Blocks], GroupedWeight]] = {
    GGMLQuantizationType.Q8_0: _q8_0,
    GGMLQuantizationType.Q4_0: _q4_0,
    GGMLQuantizationType.Q4_1: _q4_1,
    GGMLQuantizationType.Q5_0: _q5_0,
    GGMLQuantizationType.Q5_1: _q5_1,
    GGMLQuantizationType.Q2_K: _q2_k,
    GGMLQuantizationType.Q3_K: _q3_k,
    GGMLQuantizationType.Q4_K: _q4_k,
    GGMLQuantizationType.Q5_K: _q5_k,
    GGMLQuantizationType.Q6_K: _q6_k,
    GGMLQuantizationType.IQ4_NL: _iq4_nl,
    GGMLQuantizationType.IQ4_XS: _iq4_xs,
    GGMLQuantizationType.MXFP4: _mxfp4,
    GGMLQuantizationType.NVFP4: _nvfp4,
}
