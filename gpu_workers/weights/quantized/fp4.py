"""MXFP4 and NVFP4: E2M1 codes, two in a byte, with the first input in its low half."""

from collections.abc import Callable
from dataclasses import replace

import torch

from gpu_workers.layers.grouped_weight import GroupedWeight
from gpu_workers.weights.quantized.bit_packing import unpack_bits
from gpu_workers.weights.quantized.config import QuantizationConfig, ReadWeight
from gpu_workers.weights.quantized.scales import (
    EXPONENT_TYPES,
    PER_TENSOR,
    SCALE_TYPES,
    Block,
    powers_of_two,
    read_grid,
)
from gpu_workers.weights.stored_weight import StoredWeight

MX_GROUP_SIZE, NV_GROUP_SIZE = 32, 16
# Doubled, to be integers. The scales are halved.
_TABLE = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def read_mxfp4(stored: StoredWeight, part: str) -> GroupedWeight:
    codes, total_outputs = _read_codes(stored, part)
    exponents = read_grid(stored, "weight_scale", EXPONENT_TYPES, Block(1, MX_GROUP_SIZE), total_outputs)
    return GroupedWeight(codes, bits=4, scales=(powers_of_two(exponents, 0.5),), table=_TABLE)


def read_nvfp4(
    stored: StoredWeight,
    part: str,
    group_size: int,
    global_part: str,
    to_factor: Callable[[torch.Tensor], torch.Tensor] = lambda scale: scale,
) -> GroupedWeight:
    """`global_part` is the scale of the whole tensor, and `to_factor` makes it one that multiplies."""
    codes, total_outputs = _read_codes(stored, part)
    scales = read_grid(stored, "weight_scale", [torch.float8_e4m3fn], Block(1, group_size), total_outputs)
    global_scale = read_grid(stored, global_part, SCALE_TYPES, PER_TENSOR, total_outputs)
    halved = replace(global_scale, values=to_factor(global_scale.values.float()) / 2)
    return GroupedWeight(codes, bits=4, scales=(scales, halved), table=_TABLE)


def gpt_oss_reader(config: QuantizationConfig) -> ReadWeight:
    return _read_blocks


def _read_blocks(stored: StoredWeight) -> GroupedWeight:
    num_groups = -(-stored.num_inputs // MX_GROUP_SIZE)
    blocks, total_outputs = stored.rows("blocks", [torch.uint8], num_groups, MX_GROUP_SIZE // 2)
    exponents = read_grid(stored, "scales", EXPONENT_TYPES, Block(1, MX_GROUP_SIZE), total_outputs)
    codes = unpack_bits(blocks, 4, stored.num_inputs)
    return GroupedWeight(codes, bits=4, scales=(powers_of_two(exponents, 0.5),), table=_TABLE)


def _read_codes(stored: StoredWeight, part: str) -> tuple[torch.Tensor, int]:
    num_bytes = -(-stored.num_inputs // 2)
    packed, total_outputs = stored.rows(part, [torch.uint8], num_bytes, transposed=stored.is_transposed)
    return unpack_bits(packed, 4, stored.num_inputs), total_outputs
