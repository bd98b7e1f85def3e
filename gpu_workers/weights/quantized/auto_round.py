"""AutoRound's own config, over GPTQ's or AWQ's layout."""

from gpu_workers.layers.grouped_weight import GroupedWeight
from gpu_workers.weights.quantized import awq, gptq
from gpu_workers.weights.quantized.config import QuantizationConfig, ReadWeight, module_names
from gpu_workers.weights.stored_weight import StoredWeight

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
    patterns = [(config.pattern("extra_config", key), layout) for key, layout in overrides.items()]

    def read(stored: StoredWeight) -> GroupedWeight:
        names = module_names(stored)
        for name in names:
            if name in overrides:
                return overrides[name](stored)
        matches = (layout for pattern, layout in patterns if any(map(pattern.search, names)))
        return next(matches, default)(stored)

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
