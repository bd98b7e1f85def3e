"""The small files alone say whether a model is quantized, and whether it can be read."""

import json

import pytest

from gpu_workers.models.checkpoint_formats import is_quantized
from tokenline.errors import StartupError
from tokenline.runtime.model_files import ModelFiles

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128}


def compressed(weights=None, **settings):
    weights = {"num_bits": 4, "group_size": 128} | (weights or {})
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": groups,
    } | settings


def model_files(folder, **contents):
    for name, content in ({"config": {}, "tokenizer": {}} | contents).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return ModelFiles(str(folder))


@pytest.mark.parametrize(
    "contents",
    [
        {"config": {"quantization_config": {"quant_method": "mxfp4"}}},
        {"config": {"text_config": {"quantization_config": GPTQ}}},
        {"config": {"compression_config": compressed(quant_method=None)}},
        {
            "config": {
                "quantization_config": compressed(sparsity_config={"format": "dense"}, transform_config={})
            }
        },
        {"config": {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}},
        {"config": {"quantization_config": {"bits": 4}}, "quantize_config": {"group_size": 128}},
        {"quantize_config": {"bits": 4, "group_size": -1, "desc_act": True}},
        {"quantize_config": AWQ | {"format": "gemm"}},
        {"config": {"quantization_config": AWQ | {"quant_method": "awq_marlin", "version": "gemm"}}},
        {"config": {"quantization_config": GPTQ | {"quant_method": "gptq_marlin"}}},
        {"quant_config": {"w_bit": 4, "q_group_size": 128, "version": "GEMM", "zero_point": True}},
        {"hf_quant_config": {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}},
    ],
)
def test_the_settings_may_be_in_any_of_their_places(contents, tmp_path):
    assert is_quantized(model_files(tmp_path, **contents))


@pytest.mark.parametrize(
    "contents",
    [
        {},
        {"config": {"quantization_config": None}},
        {"config": {"quantization_config": compressed(config_groups=None, format="dense")}},
        {"hf_quant_config": {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}},
    ],
)
def test_settings_may_leave_the_weights_alone(contents, tmp_path):
    assert not is_quantized(model_files(tmp_path, **contents))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *[({"quant_method": name}, f"quant_method` .* '{name}'") for name in ("bitsandbytes", "hqq", "exl2")],
        ({"load_in_8bit": True}, "load_in_8bit` .* bitsandbytes"),
        ({"bits": 4}, "quant_method` .* is missing"),
        ("gptq", "` .* must be an object"),
        (GPTQ | {"bits": 5}, "bits` .* is 5"),
        (GPTQ | {"bits": None}, "bits` .* is missing"),
        (GPTQ | {"group_size": 24}, "group_size` .* is 24, .* multiple of 16"),
        (GPTQ | {"group_size": "128"}, "group_size` .* is '128'"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format` .* 'marlin'"),
        (GPTQ | {"format": "bitblas"}, "format` .* 'bitblas'"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype"),
        (GPTQ | {"rotation": "hadamard"}, "rotation` .* 'hadamard'"),
        (GPTQ | {"adapter": {"name": "lora"}}, "adapter"),
        (
            GPTQ | {"dynamic": {"+:.*q_proj": {"group_size": 8}}},
            r"dynamic\.\+:\.\*q_proj\.group_size` .* is 8",
        ),
        (GPTQ | {"dynamic": {"(": {}}}, "dynamic` .* no regular expression"),
        *[(AWQ | {"version": name}, f"version` .* '{name}'") for name in ("GEMV", "gemv_fast", "marlin")],
        (AWQ | {"quant_method": "awq_marlin", "version": "marlin"}, "version` .* 'marlin'"),
        (AWQ | {"backend": "llm-awq"}, "backend` .* 'llm-awq'"),
        (AWQ | {"bits": 8}, "bits` .* is 8"),
        (AUTO_ROUND | {"packing_format": "auto_round:llm_compressor"}, "packing_format"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, "data_type` .* 'mx_fp'"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "rotation_config"),
        (compressed(transform_config={"config_groups": {"u": {"type": "hadamard"}}}), "transform_config"),
        (
            compressed(sparsity_config={"format": "sparse-24-bitmask"}),
            r"sparsity_config\.format` .* 'sparse-24",
        ),
        *[(compressed(format=name), f"format` .* '{name}'") for name in ("marlin-24", "dense", "lut-b")],
        (compressed({"group_size": 8}), r"group_0\.weights\.group_size` .* is 8"),
        (compressed({"num_bits": 1}), "num_bits` .* is 1"),
        (compressed({"num_bits": 6, "type": "float"}), "num_bits` .* is 6"),
        (compressed({"type": "codebook"}), "type` .* 'codebook'"),
        (compressed({"type": "float", "symmetric": False}), "symmetric"),
        (compressed({"strategy": "block", "block_structure": [8, 8]}), "block_structure"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(settings, message, tmp_path):
    with pytest.raises(StartupError, match=f"`quantization_config.*{message}"):
        is_quantized(model_files(tmp_path, config={"quantization_config": settings}))


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"config": {"quantization": {"group_size": 64, "bits": 4}}}, "MLX"),
        (
            {"hf_quant_config": {"quantization": {"quant_algo": "W4A16_AWQ", "pre_quant_scale": True}}},
            r"`quantization\.quant_algo` in the model's hf_quant_config\.json is 'W4A16_AWQ'",
        ),
        (
            {"config": {"quantization_config": GPTQ}, "quantize_config": {"checkpoint_format": "marlin"}},
            r"`checkpoint_format` in the model's quantize_config\.json is 'marlin'",
        ),
    ],
)
def test_a_refusal_names_the_file_that_has_the_setting(contents, message, tmp_path):
    with pytest.raises(StartupError, match=message):
        is_quantized(model_files(tmp_path, **contents))
