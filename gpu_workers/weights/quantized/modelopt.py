"""NVIDIA's ModelOpt, which names its formats in `quant_algo`."""

from functools import partial

from gpu_workers.layers.grouped_weight import GroupedWeight
from gpu_workers.weights.quantized import fp4, fp8
from gpu_workers.weights.quantized.config import QuantizationConfig, ReadWeight, module_names
from gpu_workers.weights.quantized.scales import PER_OUTPUT, PER_TENSOR, Block
from gpu_workers.weights.stored_weight import StoredWeight
from tokenline.errors import StartupError

_FP8_BLOCKS = {"FP8": PER_TENSOR, "FP8_PER_CHANNEL_PER_TOKEN": PER_OUTPUT, "MXFP8": fp8.MX_BLOCK}
_FP8_SQUARES = ("FP8_PB_WO", "FP8_BLOCK_SCALES")
# Those of one kind differ only in their activations.
_NVFP4 = ("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8")
_MXFP4 = ("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8")


def reader(config: QuantizationConfig) -> ReadWeight | None:
    if config.get("quant_algo") is None:
        # Only the KV cache was quantized.
        return None
    if config.get("quant_algo") != "MIXED_PRECISION":
        return _layout(config)
    layouts = {module: _layout(settings) for module, settings in config.sections("quantized_layers").items()}

    def read(stored: StoredWeight) -> GroupedWeight:
        names = module_names(stored)
        # Experts may be listed by the module that holds them all.
        while names:
            for name in names:
                if name in layouts:
                    return layouts[name](stored)
            names = [name.rpartition(".")[0] for name in names if "." in name]
        raise StartupError(f"{stored.full_name} is quantized, but `quantized_layers` does not list it.")

    return read


def _layout(settings: QuantizationConfig) -> ReadWeight:
    algorithm = settings.choice("quant_algo", *_FP8_BLOCKS, *_FP8_SQUARES, *_NVFP4, *_MXFP4)
    settings.refuse("pre_quant_scale", "scales of the inputs")
    if algorithm in _FP8_BLOCKS:
        return partial(fp8.read_fp8, block=_FP8_BLOCKS[algorithm])
    if algorithm in _FP8_SQUARES:
        size = settings.group_size("group_size", default=128)
        return partial(fp8.read_fp8_by_any_name, block=Block(size, size))
    if algorithm in _MXFP4:
        settings.choice("group_size", fp4.MX_GROUP_SIZE, default=fp4.MX_GROUP_SIZE)
        return partial(fp4.read_mxfp4, part="weight")
    group_size = settings.choice("group_size", 16, 32, default=32 if algorithm == "W4A8_NVFP4_FP8" else 16)
    return partial(fp4.read_nvfp4, part="weight", group_size=group_size, global_part="weight_scale_2")
