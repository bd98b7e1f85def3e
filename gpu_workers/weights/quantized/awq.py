"""AWQ's GEMM layout: an int32 word has one input's 4-bit codes for eight outputs."""

from dataclasses import dataclass

import torch

from gpu_workers.layers.grouped_weight import GroupedWeight, PerGroup
from gpu_workers.weights.quantized.config import QuantizationConfig, ReadWeight
from gpu_workers.weights.quantized.gptq import with_dynamic_overrides, zero_point
from gpu_workers.weights.quantized.scales import SCALE_TYPES, group_layout
from gpu_workers.weights.stored_weight import StoredWeight

BITS = 4
# The output that each field of a word belongs to, from the lowest bits up.
_OUTPUT_OF_FIELD = (0, 2, 4, 6, 1, 3, 5, 7)


@dataclass(frozen=True)
class AWQLayout:
    group_size: int | None
    is_symmetric: bool

    def __call__(self, stored: StoredWeight) -> GroupedWeight:
        words = stored.tensor("qweight", [torch.int32])
        if words.dim() != 2 or len(words) != stored.num_inputs:
            raise stored.wrong_shape("qweight")
        total_outputs, outputs = 8 * words.shape[1], stored.outputs
        if outputs and outputs[-1] >= total_outputs:
            raise stored.wrong_shape("qweight")
        group_size, num_groups = group_layout(stored, self.group_size)
        scales = stored.shaped("scales", SCALE_TYPES, num_groups, total_outputs)
        zeros = _unpack_outputs(stored.shaped("qzeros", [torch.int32], num_groups, words.shape[1]))
        first_word, skipped = divmod(outputs.start, 8)
        codes = _unpack_outputs(words[:, first_word : -(-outputs.stop // 8)])
        return GroupedWeight(
            codes=codes[skipped :: outputs.step][: len(outputs)].contiguous(),
            bits=BITS,
            scales=(PerGroup(stored.select("scales", scales.T).contiguous(), group_size),),
            zero_point=zero_point(stored, zeros, BITS, group_size, self.is_symmetric),
        )


def reader(config: QuantizationConfig) -> ReadWeight:
    config.choice(config.first_key("version", "checkpoint_format", "format"), "gemm", default="gemm")
    if config.get("backend") == "llm-awq":
        raise config.unsupported("backend", "Tokenline reads AutoAWQ's GEMM layout")

    def layout(settings: QuantizationConfig) -> AWQLayout:
        settings.choice(settings.first_key("bits", "w_bit"), BITS, default=BITS)
        group_size = settings.group_size(settings.first_key("group_size", "q_group_size"), default=128)
        has_zeros = settings.choice("zero_point", True, False, default=True)
        # GPTQModel's overrides say `sym`.
        return AWQLayout(group_size, is_symmetric=not has_zeros and settings.get("sym") is not False)

    return with_dynamic_overrides(config, layout)


def _unpack_outputs(words: torch.Tensor) -> torch.Tensor:
    """From [columns, outputs / 8] to [outputs, columns]."""
    words = words.T.contiguous()
    fields = torch.empty(len(words), 8, words.shape[1], dtype=torch.uint8)
    for field, output in enumerate(_OUTPUT_OF_FIELD):
        fields[:, output] = words >> (BITS * field)
    return fields.bitwise_and_(2**BITS - 1).flatten(0, 1)
