"""FP8 codes with a scale for each tensor, output or block: AutoFP8, Transformers, DeepSeek and FBGEMM."""

import torch

from gpu_workers.layers.grouped_weight import GroupedWeight
from gpu_workers.weights.quantized.config import QuantizationConfig, ReadWeight
from gpu_workers.weights.quantized.scales import (
    EXPONENT_TYPES,
    PER_OUTPUT,
    PER_TENSOR,
    SCALE_TYPES,
    Block,
    read_scales,
)
from gpu_workers.weights.stored_weight import StoredWeight

_CODE_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
# Despite its name, the first multiplies the codes as the others do.
_SCALE_PARTS = ("weight_scale_inv", "weight_scale", "qscale_weight", "scale")
_TRANSFORMERS_BLOCK = Block(128, 128)
MX_BLOCK = Block(1, 32)


def read_fp8(stored: StoredWeight, block: Block, scale_part: str = "weight_scale") -> GroupedWeight:
    codes, total_outputs = stored.rows(
        "weight", _CODE_TYPES, stored.num_inputs, transposed=stored.is_transposed
    )
    scales = read_scales(stored, scale_part, block, total_outputs)
    return GroupedWeight(codes.contiguous(), bits=8, scales=(scales,))


def read_fp8_by_any_name(stored: StoredWeight, block: Block) -> GroupedWeight:
    """For methods whose writers differ in what they call the scales."""
    return read_fp8(stored, block, next(filter(stored.has, _SCALE_PARTS), "weight_scale"))


def reader(config: QuantizationConfig) -> ReadWeight:
    config.choice("expert_dtype", "fp8", default="fp8")
    config.refuse("weight_scale_semantics", "GPTQModel's FP8, whose scales divide")
    block = Block(*config.block_size("weight_block_size")) if config.get("weight_block_size") else None

    def read(stored: StoredWeight) -> GroupedWeight:
        part = next(filter(stored.has, _SCALE_PARTS), "weight_scale_inv" if block else "weight_scale")
        if stored.is_embedding or block is None:
            return read_fp8(stored, _block_by_shape(stored, part, block or _TRANSFORMERS_BLOCK), part)
        return read_fp8(stored, block, part)

    return read


def fbgemm_reader(config: QuantizationConfig) -> ReadWeight:
    return lambda stored: read_fp8(stored, PER_OUTPUT)


def mx_reader(config: QuantizationConfig) -> ReadWeight:
    return lambda stored: read_fp8_by_any_name(stored, MX_BLOCK)


def _block_by_shape(stored: StoredWeight, part: str, block: Block) -> Block:
    """Where the config does not say what shares a scale."""
    num_scales = stored.tensor(part, (*SCALE_TYPES, *EXPONENT_TYPES)).numel()
    if num_scales == 1 or (stored.is_stacked and num_scales == 2):
        return PER_TENSOR
    _, total_outputs = stored.rows("weight", _CODE_TYPES, stored.num_inputs, transposed=stored.is_transposed)
    return PER_OUTPUT if num_scales == total_outputs else block
