"""GPTQ, as AutoGPTQ, GPTQModel and AutoRound write it: the codes of each output are packed in int32 words."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from gpu_workers.layers.grouped_weight import GroupedWeight, PerGroup
from gpu_workers.weights.quantized.bit_packing import num_words, unpack_bits
from gpu_workers.weights.quantized.config import QuantizationConfig, ReadWeight, module_names
from gpu_workers.weights.quantized.scales import SCALE_TYPES, group_layout, sort_by_group
from gpu_workers.weights.stored_weight import StoredWeight

BITS = (2, 3, 4, 8)


@dataclass(frozen=True)
class GPTQLayout:
    bits: int
    group_size: int | None
    is_symmetric: bool
    # The first version of the format stores each zero point less one.
    has_lowered_zeros: bool
    needs_g_idx: bool = False

    def __call__(self, stored: StoredWeight) -> GroupedWeight:
        if stored.is_embedding:
            raise stored.invalid("qweight", "is an embedding in groups of tokens, which is not supported")
        words_per_output = num_words(stored.num_inputs, self.bits)
        words, total_outputs = stored.rows("qweight", [torch.int32], words_per_output, transposed=True)
        group_size, num_groups = group_layout(stored, self.group_size)
        scales = stored.shaped("scales", SCALE_TYPES, num_groups, total_outputs)
        zero_words = stored.shaped("qzeros", [torch.int32], num_groups, num_words(total_outputs, self.bits))
        zeros = self._unpack_zeros(zero_words, total_outputs)
        weight = GroupedWeight(
            codes=unpack_bits(words, self.bits, stored.num_inputs),
            bits=self.bits,
            scales=(PerGroup(stored.select("scales", scales.T).contiguous(), group_size),),
            zero_point=zero_point(stored, zeros.T, self.bits, group_size, self.is_symmetric),
        )
        if stored.has("g_idx") or (self.needs_g_idx and num_groups > 1):
            return sort_by_group(weight, stored, "g_idx", self.needs_g_idx)
        return weight

    def _unpack_zeros(self, words: torch.Tensor, count: int) -> torch.Tensor:
        if not self.has_lowered_zeros:
            return unpack_bits(words, self.bits, count)
        if self.bits == 3:
            return (unpack_bits(words, self.bits, count) + 1) & 7
        # GPTQModel subtracts from whole words, so a zero point of 0 has borrowed from its neighbour.
        one_in_each_field = (2**32 - 1) // (2**self.bits - 1)
        return unpack_bits(words + one_in_each_field, self.bits, count)


def zero_point(
    stored: StoredWeight, zeros: torch.Tensor, bits: int, group_size: int, is_symmetric: bool
) -> int | PerGroup:
    """`zeros` is [all outputs, groups], so that every rank comes to the same form."""
    middle = 1 << (bits - 1)
    if is_symmetric:
        lowest, highest = map(int, zeros.aminmax())
        if lowest == highest == middle:
            return middle
        if lowest == highest and abs(lowest - middle) == 1:
            raise stored.invalid(
                "qzeros",
                f"gives zero points of {lowest}, where symmetric ones are {middle}. "
                "The config may have `gptq` and `gptq_v2` the wrong way round",
            )
    # Even if the config says symmetric: that is Transformers' default, and the makers' kernels read these.
    return PerGroup(stored.select("qzeros", zeros).contiguous(), group_size)


def reader(config: QuantizationConfig) -> ReadWeight:
    config.refuse("is_marlin_format", "Marlin's layout")
    format_key = config.first_key("checkpoint_format", "format")
    has_lowered_zeros = config.choice(format_key, "gptq", "gptq_v2", default="gptq") == "gptq"

    def layout(settings: QuantizationConfig) -> GPTQLayout:
        return GPTQLayout(
            bits=settings.choice("bits", *BITS),
            group_size=settings.group_size("group_size", default=-1),
            # Early files do not say, and their zero points are right either way.
            is_symmetric=settings.choice("sym", True, False, default=False),
            has_lowered_zeros=has_lowered_zeros,
            needs_g_idx=bool(settings.get("desc_act")) and not settings.get("static_groups"),
        )

    return with_dynamic_overrides(config, layout)


def with_dynamic_overrides(
    config: QuantizationConfig, layout: Callable[[QuantizationConfig], ReadWeight]
) -> ReadWeight:
    """GPTQModel's `dynamic` gives other settings to the modules that match. The first match holds."""

    def checked_layout(settings: QuantizationConfig) -> ReadWeight:
        settings.refuse("rotation", "rotations")
        settings.refuse("adapter", "low-rank corrections")
        settings.choice("pack_dtype", "int32", default="int32")
        return layout(settings)

    default = checked_layout(config)
    # What `-:` excludes is stored as floats, and never comes here.
    overrides = [
        (config.pattern("dynamic", expression.removeprefix("+:")), checked_layout(settings.over(config)))
        for expression, settings in config.sections("dynamic").items()
        if not expression.startswith("-:")
    ]

    def read(stored: StoredWeight) -> GroupedWeight:
        names = module_names(stored)
        matches = (one for pattern, one in overrides if any(map(pattern.match, names)))
        return next(matches, default)(stored)

    return read
