"""Small random checkpoints in each quantized safetensors format."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import checkpoints
from tests.support import quantized_tensors as tensors
from tests.support.quantized_tensors import INT4, MXFP4, NVFP4

_LAYERS = r"(layers|h)\.\d+\.(?!.*(router|gate$))"
_STACKED = re.compile(r"(.*)\.(experts\.gate_up_proj|experts\.down_proj|(in|out)put_linear\.weight)")


@dataclass(frozen=True)
class Format:
    config: dict
    # From a matrix to its stored parts and the weights that they mean.
    quantize: Callable
    # Other functions, or None for floats, for the modules whose names have these expressions.
    overrides: tuple = ()
    # Of what is not quantized.
    dtype: torch.dtype = torch.bfloat16
    file: str = "config.json"
    # Otherwise each expert gets its own modules, as most quantizers give it.
    keeps_experts_stacked: bool = False
    variant: str = "llama"

    def quantizer(self, module):
        for expression, quantize in (*self.overrides, (_LAYERS, self.quantize)):
            if re.search(expression, module):
                return quantize
        return None


def _gptq(bits=4, group_size=32, sym=True, desc_act=False, format="gptq", extra=None, **options):
    settings = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    config = {"quant_method": "gptq", "checkpoint_format": format, **settings, **(extra or {})}
    quantize = partial(tensors.gptq, **settings, lowers_zeros=format == "gptq")
    return Format(config, quantize, dtype=torch.float16, **options)


def _awq(config, sym=False, **options):
    # Eight outputs share a word.
    overrides = ((r"in_proj_[ab]$", None),)
    return Format(config, partial(tensors.awq, sym=sym), overrides, torch.float16, **options)


def _compressed(format, weights, other_groups=(), **options):
    """Each of `other_groups` is a target, an expression for its modules, a format and its settings."""
    groups = [("Linear", None, format, weights), *other_groups]
    config = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": "mixed-precision" if other_groups else format,
        "config_groups": {
            f"group_{index}": {"targets": [target], "weights": settings}
            | ({"format": its_format} if other_groups else {})
            for index, (target, _, its_format, settings) in enumerate(groups)
        },
        "ignore": [] if other_groups else ["lm_head"],
    }
    quantizers = [
        (group[1], partial(tensors.compressed, format=group[2], settings=group[3])) for group in groups
    ]
    return Format(config, quantizers[0][1], tuple(quantizers[1:]), **options)


def _fp8(config, block=(None, None), scale_part="weight_scale", extra=None, **options):
    def quantize(weight):
        parts, values = tensors.fp8(weight, block, scale_part, ue8m0=config.get("scale_fmt") == "ue8m0")
        return parts | (extra or {}), values

    return Format(config, quantize, **options)


def _modelopt(algorithm, **settings):
    return {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": algorithm, **settings}}


_INT8 = {"num_bits": 8, "type": "int", "strategy": "channel"}
_FP8 = {"num_bits": 8, "type": "float", "strategy": "channel"}
_INPUT_SCALE = {"input_scale": torch.tensor(0.02)}
_FORMATS = {
    "awq": _awq({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}),
    "awq-sym": _awq(
        {"w_bit": 4, "q_group_size": 32, "version": "GEMM", "zero_point": False},
        True,
        file="quant_config.json",
    ),
    "gptq": _gptq(),
    # The last group is short.
    "gptq-act-order": _gptq(group_size=64, sym=False, desc_act=True),
    "gptq-2-bit": _gptq(2, 16, sym=False, format="gptq_v2"),
    "gptq-3-bit": _gptq(3, sym=False, desc_act=True),
    "gptq-8-bit": _gptq(8, -1, file="quantize_config.json"),
    "gptq-dynamic": _gptq(
        extra={
            "lm_head": True,
            "dynamic": {
                r"-:.*\.0\..*up_proj": {},
                r"+:.*\.[kv]_proj": {"bits": 8, "group_size": 16, "sym": False},
            },
        },
        overrides=(
            (r"\.0\..*up_proj", None),
            (r"\.[kv]_proj", partial(tensors.gptq, bits=8, group_size=16, sym=False)),
            ("lm_head", tensors.gptq),
        ),
    ),
    "auto-round": Format(
        {
            "quant_method": "auto-round",
            "packing_format": "auto_round:auto_gptq",
            "bits": 4,
            "group_size": 32,
            "sym": True,
            "extra_config": {
                "model.layers.1.self_attn.q_proj": {"bits": 2},
                "k_proj": {"bits": 8},
                r"\.v_proj$": {"group_size": 16},
                ".*o_proj.*": {"bits": 16, "data_type": "float"},
            },
        },
        tensors.gptq,
        (
            (r"layers\.1\.self_attn\.q_proj", partial(tensors.gptq, bits=2)),
            ("k_proj", partial(tensors.gptq, bits=8)),
            (r"\.v_proj$", partial(tensors.gptq, group_size=16)),
            ("o_proj", None),
        ),
    ),
    "compressed-int4": _compressed("pack-quantized", INT4),
    "compressed-int4-asym": _compressed("pack-quantized", INT4 | {"symmetric": False}),
    "compressed-int4-act-order": _compressed("pack-quantized", INT4 | {"actorder": "group"}),
    "compressed-int8": _compressed("pack-quantized", _INT8),
    "compressed-w8a8": _compressed("int-quantized", _INT8, keeps_experts_stacked=True),
    "compressed-w8a8-asym": _compressed("int-quantized", _INT8 | {"symmetric": False}),
    "compressed-fp8-tensor": _compressed("float-quantized", _FP8 | {"strategy": "tensor"}),
    "compressed-fp8-channel": _compressed("float-quantized", _FP8, keeps_experts_stacked=True),
    "compressed-fp8-block": _compressed(
        "float-quantized", _FP8 | {"strategy": "block", "block_structure": [16, 32]}
    ),
    "compressed-nvfp4": _compressed("nvfp4-pack-quantized", NVFP4),
    "compressed-mxfp4": _compressed("mxfp4-pack-quantized", MXFP4),
    "compressed-mxfp8": _compressed("mxfp8-quantized", MXFP4 | {"num_bits": 8}),
    "compressed-mixed": _compressed(
        "pack-quantized",
        INT4,
        [
            (r"re:.*\.v_proj$", r"\.v_proj$", "float-quantized", _FP8),
            (r"re:.*\.up_proj$", r"\.up_proj$", "nvfp4-pack-quantized", NVFP4),
            (
                r"re:.*\.down_proj$",
                r"\.down_proj$",
                "pack-quantized",
                INT4 | {"num_bits": 5, "symmetric": False},
            ),
            ("lm_head", "lm_head", "pack-quantized", _INT8),
            ("Embedding", "embed_tokens|wte", "pack-quantized", INT4 | {"num_bits": 6, "group_size": 16}),
        ],
    ),
    "fp8": _fp8({"quant_method": "fp8", "activation_scheme": "static"}, extra=_INPUT_SCALE),
    # The last blocks are short.
    "fp8-block": _fp8(
        {"quant_method": "fp8", "weight_block_size": [64, 64]},
        (64, 64),
        "weight_scale_inv",
        keeps_experts_stacked=True,
    ),
    "fp8-ue8m0": _fp8(
        {"quant_method": "fp8", "weight_block_size": [16, 32], "scale_fmt": "ue8m0"},
        (16, 32),
        "weight_scale_inv",
    ),
    "fbgemm-fp8": _fp8({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, (1, None)),
    "modelopt-fp8": _fp8(
        _modelopt("FP8", kv_cache_quant_algo="FP8"), extra=_INPUT_SCALE, file="hf_quant_config.json"
    ),
    "modelopt-nvfp4": Format(
        _modelopt("NVFP4", group_size=16),
        tensors.modelopt_nvfp4,
        file="hf_quant_config.json",
        keeps_experts_stacked=True,
    ),
    "mxfp4": Format(
        {"quant_method": "mxfp4"},
        None,
        ((r"experts\.(gate_up|down)_proj$", tensors.gpt_oss_mxfp4),),
        keeps_experts_stacked=True,
        variant="gpt_oss",
    ),
}
FORMATS = list(_FORMATS)


def quantized(folder, format, variant=None):
    """Writes a checkpoint, and gives Transformers' model with the dequantized weights, in float32.

    `variant` is one of `checkpoints.VARIANTS`. It is llama by default, but gpt_oss for mxfp4, which has only
    that family's experts.
    """
    model = checkpoints.random_model(*aligned(variant or _FORMATS[format].variant))
    return quantize_saved(checkpoints.save(folder, model), format)


def aligned(variant):
    """Its family and sizes, changed so that every matrix has a multiple of 32 inputs."""
    family, sizes = checkpoints.VARIANTS[variant]
    changes = {"hidden_size": 96, "num_attention_heads": 6, "head_dim": 16, "global_head_dim": 32}
    changes |= {"intermediate_size": 160, "moe_intermediate_size": 96, "shared_expert_intermediate_size": 32}
    changes |= {"n_embd": 96, "n_head": 3, "n_inner": 160, "hidden_size_per_layer_input": 32}
    changes |= {"linear_key_head_dim": 8, "linear_value_head_dim": 16, "block_multiple_of": 32}
    sizes = {key: changes.get(key, size) for key, size in sizes.items()}
    if "short_factor" in (rope := sizes.get("rope_parameters", {})):
        factors = {key: (rope[key] * 3)[:8] for key in ("short_factor", "long_factor")}
        sizes["rope_parameters"] = rope | factors
        sizes["rope_parameters"].pop("partial_rotary_factor", None)
    return family, sizes


def quantize_saved(folder, format, model_class=transformers.AutoModelForCausalLM):
    """Replaces a saved model's weights."""
    spec, path = _FORMATS[format], folder / "model.safetensors"
    config = json.loads((folder / "config.json").read_text())
    torch.manual_seed(1)
    stored, meant = {}, {}
    for name, tensor in load_file(path).items():
        parts, meant[name] = _quantize(spec, name, tensor.to(spec.dtype), config["model_type"])
        stored |= parts
    assert stored.keys() != meant.keys(), f"{format} quantizes nothing in this model"
    _save(meant, path)
    oracle = model_class.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    # Its weights are still mapped from the file.
    path.unlink()
    _save(stored, path)
    content = config | {"quantization_config": spec.config} if spec.file == "config.json" else spec.config
    (folder / spec.file).write_text(json.dumps(content))
    return oracle.eval()


def _quantize(spec, name, tensor, family):
    """The tensors to store in its place, and what they mean."""
    module = name.removesuffix(".weight")
    quantize = spec.quantizer(module)
    if quantize and _STACKED.fullmatch(name):
        return _quantize_experts(spec, name, tensor.float(), is_interleaved=family == "gpt_oss")
    if name.endswith("_proj_bias") and not spec.keeps_experts_stacked:
        biases = _split_experts(name.removesuffix("_bias"), tensor, is_interleaved=True)
        return {f"{module}.bias": bias for module, bias in biases.items()}, tensor.float()
    is_transposed = family == "gpt2" and ".h." in name
    # ModelOpt makes linear layers of GPT-2's.
    stays_transposed = is_transposed and "producer" not in spec.config
    if not quantize or tensor.dim() != 2 or module == name:
        return {name: tensor}, tensor.float()
    parts, values = quantize(tensor.float().T if is_transposed else tensor.float())
    if stays_transposed and "weight" in parts:
        parts = {part: one.t() for part, one in parts.items()}
    return {f"{module}.{part}": one for part, one in parts.items()}, values.T if is_transposed else values


def _quantize_experts(spec, name, stack, is_interleaved):
    stack = stack.mT.contiguous() if is_interleaved else stack
    stored = {}
    if spec.keeps_experts_stacked:
        experts = [spec.quantizer(name)(matrix) for matrix in stack]
        stack = torch.stack([values for _, values in experts])
        for part in experts[0][0]:
            tensor = torch.stack([parts[part] for parts, _ in experts])
            is_transposed = is_interleaved and part.startswith("weight") and tensor.dim() == 3
            stored[_stacked_name(spec, name, part)] = tensor.mT if is_transposed else tensor
    else:
        for module, matrix in _split_experts(name, stack, is_interleaved).items():
            quantize = spec.quantizer(module) or (lambda weight: ({"weight": weight.to(spec.dtype)}, weight))
            parts, values = quantize(matrix.clone())
            stored |= {f"{module}.{part}": tensor for part, tensor in parts.items()}
            matrix.copy_(values)
    return stored, stack.mT if is_interleaved else stack


def _stacked_name(spec, name, part):
    if name.endswith(".weight"):
        return name.removesuffix("weight") + part
    if part == "weight" or (part.startswith("weight") and "producer" not in spec.config):
        return name + part.removeprefix("weight")
    return f"{name}_{part}"


def _split_experts(name, stack, is_interleaved):
    """Views of it, by the names of their own modules."""
    prefix, views = _STACKED.fullmatch(name)[1], {}
    for index, expert in enumerate(stack):
        if "down_proj" in name or "output_linear" in name:
            parts = {"down_proj": expert}
        else:
            gate, up = (expert[::2], expert[1::2]) if is_interleaved else expert.chunk(2)
            parts = {"gate_proj": gate, "up_proj": up}
        views |= {f"{prefix}.experts.{index}.{part}": view for part, view in parts.items()}
    return views


def _save(content, path):
    copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in content.items()}
    save_file(copies, path, {"format": "pt"})
