"""Quantizes one matrix as each format stores it. Each gives the stored parts, and the weights they mean."""

import torch
from compressed_tensors.compressors import BaseCompressor, pack_to_int32, unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
NVFP4 |= {"scale_dtype": "torch.float8_e4m3fn"}
MXFP4 = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}


def gptq(weight, bits=4, group_size=32, sym=True, desc_act=False, lowers_zeros=True):
    codes, scales, zeros, groups = _round_to_groups(weight, bits, group_size, sym, desc_act)
    parts = {
        "qweight": _pack(codes, bits).T,
        "scales": scales.T,
        "qzeros": _pack(zeros.T - int(lowers_zeros), bits),
        "g_idx": groups.int(),
    }
    return parts, (codes - zeros[:, groups]) * scales.float()[:, groups]


def awq(weight, group_size=32, sym=False):
    def pack(values):
        return _pack(values.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    codes, scales, zeros, groups = _round_to_groups(weight, 4, group_size, sym, desc_act=False)
    parts = {"qweight": pack(codes), "scales": scales.T, "qzeros": pack(zeros)}
    return parts, (codes - zeros[:, groups]) * scales.float()[:, groups]


def compressed(weight, format, settings):
    """By compressed-tensors, both ways."""
    if settings.get("actorder") == "group":
        return _compressed_with_g_idx(weight, format, settings)
    args = QuantizationArgs(**settings)
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    parts = {"weight": weight} | quantization_parameters(weight, args)
    compressor = BaseCompressor.get_value_from_registry(format)
    parts = compressor.compress(parts, scheme)
    scale = parts["weight_scale"]
    if format == "nvfp4-pack-quantized":
        # Its `decompress` rounds the products to bf16.
        values = unpack_fp4_from_uint8(parts["weight_packed"], *weight.shape, torch.float32)
        return parts, dequantize(values, scale.float(), args=args, global_scale=parts["weight_global_scale"])
    exact = {"weight_scale": scale.float()} if scale.is_floating_point() else {}
    return parts, compressor.decompress(parts | exact, scheme)["weight"].float()


def quantization_parameters(weight, args):
    """What llm-compressor's min-max observer would find."""
    block = {
        "tensor": weight.shape,
        "channel": (1, weight.shape[1]),
        "block": args.block_structure,
    }.get(args.strategy, (1, args.group_size))
    lowest, highest = -_block_maxima(-weight, block), _block_maxima(weight, block)
    if args.strategy == "tensor":
        lowest, highest = lowest[0], highest[0]
    parts = {}
    if args.strategy == "tensor_group":
        parts["weight_global_scale"] = generate_gparam(lowest.min(), highest.max())
    scale, zero_point = calculate_qparams(lowest, highest, args, parts.get("weight_global_scale"))
    return parts | {"weight_scale": scale.bfloat16(), "weight_zero_point": zero_point}


def fp8(weight, block=(None, None), scale_part="weight_scale", dtype=torch.float8_e4m3fn, ue8m0=False):
    """Dequantized by Transformers, which needs whole blocks."""
    block = [size or whole for size, whole in zip(block, weight.shape, strict=True)]
    scales = _block_maxima(weight.abs(), block) / torch.finfo(dtype).max
    exponents = scales.log2().ceil()
    scales = exponents.exp2() if ue8m0 else scales
    expanded = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    padding = (0, expanded.shape[1] - weight.shape[1], 0, len(expanded) - len(weight))
    codes = (torch.nn.functional.pad(weight, padding) / expanded).to(dtype)
    scales = (exponents + 127).to(torch.uint8) if ue8m0 else scales
    values = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    unpadded = slice(len(weight)), slice(weight.shape[1])
    stored_scales = scales.reshape(()) if scales.numel() == 1 else scales
    return {"weight": codes[unpadded], scale_part: stored_scales}, values[unpadded]


def gpt_oss_mxfp4(weight):
    """Dequantized by Transformers."""
    packed, _ = compressed(weight, "mxfp4-pack-quantized", MXFP4)
    blocks, scales = packed["weight_packed"].unflatten(1, (-1, 16)), packed["weight_scale"]
    values = convert_moe_packed_tensors(blocks[None], scales[None], dtype=torch.float32)[0].T
    return {"blocks": blocks, "scales": scales}, values


def modelopt_nvfp4(weight):
    packed, values = compressed(weight, "nvfp4-pack-quantized", NVFP4)
    scales = {"weight_scale": packed["weight_scale"], "weight_scale_2": 1 / packed["weight_global_scale"][0]}
    return {"weight": packed["weight_packed"], **scales}, values


def _compressed_with_g_idx(weight, format, settings):
    """compressed-tensors no longer writes this, so it gets the inputs already sorted by group."""
    order, bits = torch.randperm(weight.shape[1]), settings["num_bits"]
    parts, values = compressed(weight[:, order], format, settings | {"actorder": None})
    place = order.argsort()
    groups = place // settings["group_size"]
    assert settings.get("symmetric", True)
    codes = (values[:, place] / parts["weight_scale"].float()[:, groups]).round().to(torch.int8)
    return parts | {"weight_packed": pack_to_int32(codes, bits), "weight_g_idx": groups.int()}, values[
        :, place
    ]


def _round_to_groups(weight, bits, group_size, sym, desc_act):
    num_inputs, top = weight.shape[1], 2**bits - 1
    group_size = num_inputs if group_size == -1 else group_size
    place = torch.randperm(num_inputs) if desc_act else torch.arange(num_inputs)
    ordered = weight[:, place.argsort()]
    lowest, highest = -_block_maxima(-ordered, (1, group_size)), _block_maxima(ordered, (1, group_size))
    scales = ((2 * torch.maximum(-lowest, highest) if sym else highest - lowest) / top).half()
    # The first version of GPTQ cannot store 0.
    zeros = torch.full_like(lowest, 2 ** (bits - 1)) if sym else (-lowest / scales).round().clamp(1, top)
    groups = place // group_size
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    return codes, scales, zeros, groups


def _block_maxima(weight, block):
    return torch.nn.functional.max_pool2d(weight[None], tuple(block), ceil_mode=True)[0]


def _pack(unsigned, bits):
    return pack_to_int32((unsigned - 2 ** (bits - 1)).to(torch.int8), bits)
