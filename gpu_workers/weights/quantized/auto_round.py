"""AutoRound's own config, over GPTQ's or AWQ's layout."""

import re

from gpu_workers.layers.grouped_weight import GroupedWeight
from gpu_workers.weights.quantized import awq, gptq
from gpu_workers.weights.quantized.config import QuantizationConfig, ReadWeight, module_names
from gpu_workers.weights.stored_weight import StoredWeight

_NAME = re.compile(r"[\w.]+")
# Early releases named a kernel after the layout.
_PACKINGS = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round:gptq:exllamav2": "gptq",
    "auto_round:gptq:tritonv2": "gptq",
    "auto": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:exllamav2": "gptq_v2",
    "auto_round:tritonv2": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}


def reader(config: QuantizationConfig) -> ReadWeight:
    packing_key = config.first_key("packing_format", "backend")
    packing = _PACKINGS[config.choice(packing_key, *_PACKINGS, default="auto")]
    default = _layout(config, packing)
    # A key is a module's name, or else an expression to search for. Floats never come here.
    overrides = {
        key: _layout(settings.over(config), packing)
        for key, settings in config.sections("extra_config").items()
        if settings.values and settings.get("bits") not in (16, 32)
    }
    # There may be a name for each of 10,000 experts, too many to try as expressions on every module.
    patterns = {key: config.pattern("extra_config", key) for key in overrides if not _NAME.fullmatch(key)}

    def read(stored: StoredWeight) -> GroupedWeight:
        names = module_names(stored)
        for name in names:
            if name in overrides:
                return overrides[name](stored)
        all_names = " ".join(names)
        for key, layout in overrides.items():
            if any(map(patterns[key].search, names)) if key in patterns else key in all_names:
                return layout(stored)
        return default(stored)

    return read


def _layout(settings: QuantizationConfig, packing: str) -> ReadWeight:
    for key in ("rotation_config", "spinquant_config", "hadamard_config"):
        settings.refuse(key, "rotations")
    settings.choice("data_type", "int", "int_sym", "int_asym", default="int")
    group_size = settings.group_size("group_size", default=128)
    is_symmetric = settings.choice("sym", True, False, default=False)
    if packing == "awq":
        settings.choice("bits", awq.BITS)
        return awq.AWQLayout(group_size, is_symmetric)
    bits = settings.choice("bits", *gptq.BITS)
    return gptq.GPTQLayout(bits, group_size, is_symmetric, has_lowered_zeros=packing == "gptq")
