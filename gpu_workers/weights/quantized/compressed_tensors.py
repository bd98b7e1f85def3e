"""compressed-tensors, which llm-compressor writes. Each group of modules has its own scheme."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch

from gpu_workers.layers.grouped_weight import GroupedWeight, PerGroup
from gpu_workers.weights.quantized import fp4, fp8
from gpu_workers.weights.quantized.bit_packing import num_words, unpack_bits
from gpu_workers.weights.quantized.config import QuantizationConfig, ReadWeight, module_names
from gpu_workers.weights.quantized.scales import (
    PER_OUTPUT,
    PER_TENSOR,
    Block,
    read_grid,
    read_scales,
    sort_by_group,
)
from gpu_workers.weights.stored_weight import StoredWeight
from tokenline.errors import StartupError

# The tensors show which of these a module has.
_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
)
_ZERO_POINT, _G_IDX = "weight_zero_point", "weight_g_idx"
_ZERO_TYPES = (torch.int8, torch.uint8, torch.int32, torch.float8_e4m3fn, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class _IntegerLayout:
    """Codes and zero points are signed, or packed with half their range added."""

    bits: int
    block: Block
    is_symmetric: bool

    def __call__(self, stored: StoredWeight) -> GroupedWeight:
        if stored.has("weight_packed"):
            words_per_output = num_words(stored.num_inputs, self.bits)
            words, total_outputs = stored.rows("weight_packed", [torch.int32], words_per_output)
            codes = unpack_bits(words, self.bits, stored.num_inputs)
            _check_weight_shape(stored, total_outputs)
        else:
            signed, total_outputs = stored.rows(
                "weight", [torch.int8], stored.num_inputs, transposed=stored.is_transposed
            )
            codes = self._unsigned(stored, "weight", signed)
        scales = read_scales(stored, "weight_scale", self.block, total_outputs)
        zero_point = 1 << (self.bits - 1) if self.is_symmetric else self._zeros(stored, scales, total_outputs)
        return GroupedWeight(codes, self.bits, scales=(scales,), zero_point=zero_point)

    def _zeros(self, stored: StoredWeight, scales: PerGroup, total_outputs: int) -> PerGroup:
        if stored.dtype(_ZERO_POINT) != torch.int32:
            zeros = read_grid(stored, _ZERO_POINT, [torch.int8], self.block, total_outputs)
            return replace(zeros, values=self._unsigned(stored, _ZERO_POINT, zeros.values))
        num_groups = scales.values.shape[1]
        words = stored.shaped(_ZERO_POINT, [torch.int32], num_words(total_outputs, self.bits), num_groups)
        all_zeros = unpack_bits(words.T, self.bits, total_outputs).T
        return replace(scales, values=stored.select(_ZERO_POINT, all_zeros).contiguous())

    def _unsigned(self, stored: StoredWeight, part: str, signed: torch.Tensor) -> torch.Tensor:
        unsigned = signed.contiguous().view(torch.uint8) + (1 << (self.bits - 1))
        if self.bits < 8 and unsigned.numel() and int(unsigned.max()) >> self.bits:
            raise stored.invalid(part, f"has values that do not fit the config's {self.bits} bits")
        return unsigned


@dataclass(frozen=True)
class _Scheme:
    layout: ReadWeight
    is_symmetric: bool
    needs_g_idx: bool

    def __call__(self, stored: StoredWeight) -> GroupedWeight:
        weight = self.layout(stored)
        # Early releases saved them anyway.
        has_idle_zeros = self.is_symmetric and stored.has(_ZERO_POINT)
        if has_idle_zeros and stored.tensor(_ZERO_POINT, (*_ZERO_TYPES, torch.float32)).float().any():
            raise stored.invalid(_ZERO_POINT, "is not zero, but the config says symmetric")
        if self.needs_g_idx or stored.has(_G_IDX):
            return sort_by_group(weight, stored, _G_IDX, self.needs_g_idx)
        return weight


def reader(config: QuantizationConfig) -> ReadWeight | None:
    config.refuse("transform_config", "transforms, such as rotations")
    # Sparse weights that are stored with their zeros need nothing.
    config.section("sparsity_config").choice("format", "dense", default="dense")
    schemes: dict[str, _Scheme] = {}
    for group in config.sections("config_groups").values():
        if group.get("weights") is not None:
            targets = group.get("targets")
            if not isinstance(targets, list) or not all(isinstance(target, str) for target in targets):
                raise group.invalid("targets", "must be a list of strings")
            schemes |= dict.fromkeys(targets, _scheme(group.over(config)))
    if not schemes:
        # Only activations or the KV cache were quantized.
        return None
    patterns = [
        (config.pattern("config_groups", target.removeprefix("re:")), schemes[target])
        for target in sorted(schemes)
        if target.startswith("re:")
    ]

    # `ignore` lists modules that are stored as floats, and never come here.
    def read(stored: StoredWeight) -> GroupedWeight:
        # Targets may be of the names in the file or of those in memory, so the tensors settle a tie.
        errors = []
        for scheme in _matching_schemes(stored, schemes, patterns):
            try:
                return scheme(stored)
            except StartupError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        raise StartupError(
            f"{stored.full_name} is quantized, but none of `config_groups` has it as a target."
        )

    return read


def _matching_schemes(
    stored: StoredWeight, schemes: dict[str, _Scheme], patterns: list[tuple[re.Pattern[str], _Scheme]]
) -> Iterator[_Scheme]:
    """As in compressed-tensors, a name comes before an expression, and that before a class."""
    names = module_names(stored)
    yield from (schemes[name] for name in names if name in schemes)
    yield from (scheme for pattern, scheme in patterns if any(map(pattern.match, names)))
    # `Linear`, `Embedding`, or a family's own, such as `Gemma3TextScaledWordEmbedding`.
    for target, scheme in schemes.items():
        if target.isidentifier() and target[0].isupper() and ("Embedding" in target) == stored.is_embedding:
            yield scheme


def _scheme(group: QuantizationConfig) -> _Scheme:
    # In the `dense` format, weights are floats that have yet to be rounded.
    group.choice("format", *_FORMATS, default="naive-quantized")
    weights = group.section("weights")
    weights.refuse("dynamic", "weights that are quantized as they are used")
    block, is_symmetric = _block(weights), weights.choice("symmetric", True, False, default=True)
    layout: ReadWeight
    if weights.choice("type", "int", "float", default="int") == "int":
        layout = _IntegerLayout(weights.choice("num_bits", *range(2, 9), default=8), block, is_symmetric)
    elif not is_symmetric:
        raise weights.unsupported("symmetric", "Float codes cannot have zero points")
    elif weights.choice("num_bits", 4, 8, default=8) == 8:
        layout = partial(fp8.read_fp8, block=block)
    elif weights.choice("group_size", fp4.NV_GROUP_SIZE, fp4.MX_GROUP_SIZE) == fp4.MX_GROUP_SIZE:
        layout = partial(fp4.read_mxfp4, part="weight_packed")
    else:
        layout = partial(
            fp4.read_nvfp4,
            part="weight_packed",
            group_size=fp4.NV_GROUP_SIZE,
            global_part="weight_global_scale",
            to_factor=torch.reciprocal,
        )
    # With `weight` or `static`, only the quantizer took the inputs in another order.
    actorder = weights.choice("actorder", "group", "dynamic", "weight", "static", True, False, default=False)
    has_groups = block.outputs == 1 and block.inputs is not None
    return _Scheme(layout, is_symmetric, needs_g_idx=has_groups and actorder in ("group", "dynamic", True))


def _block(weights: QuantizationConfig) -> Block:
    implied = "tensor" if weights.get("group_size") is None else "group"
    match weights.choice("strategy", "tensor", "channel", "group", "tensor_group", "block", default=implied):
        case "tensor":
            return PER_TENSOR
        case "channel":
            return PER_OUTPUT
        case "block":
            return Block(*weights.block_size("block_structure"))
        case _:
            return Block(1, weights.group_size("group_size"))


def _check_weight_shape(stored: StoredWeight, total_outputs: int) -> None:
    """The last word of a row may be part full, so only this tensor has the exact number of inputs."""
    if not stored.has("weight_shape"):
        return
    shape = stored.tensor("weight_shape", (torch.int64, torch.int32)).tolist()
    if shape != [total_outputs, stored.num_inputs]:
        raise stored.invalid("weight_shape", f"is {shape}, which config.json contradicts")
