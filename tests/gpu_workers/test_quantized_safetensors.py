"""Quantized safetensors hold the weights that their makers, compressed-tensors and Transformers say."""

import json
import logging
import re
from pathlib import Path

import pytest
import torch
import transformers
from compressed_tensors.compressors import ModelCompressor, pack_to_int32
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from gpu_workers.layers.grouped_weight import GroupedWeight, PerGroup
from gpu_workers.layers.weight import dense
from gpu_workers.weights import tensor_files
from gpu_workers.weights.checkpoint import Checkpoint
from gpu_workers.weights.quantized.bit_packing import unpack_bits
from gpu_workers.weights.reader import WeightName
from tests.support import checkpoints, quantized_tensors
from tests.support.engines import all_logits, load
from tests.support.quantized_checkpoints import FORMATS, aligned, quantize_saved, quantized
from tokenline.errors import StartupError
from tokenline.runtime.model_files import ModelFiles

# Longer than LongRoPE's original context, since Transformers picks its factors by that.
TOKENS = list(range(5, 85))
MAKERS = Path(__file__).parent / "fixtures" / "packed_by_makers.safetensors"
with safe_open(MAKERS, "pt") as file:
    MAKERS_CONFIGS = dict(sorted(file.metadata().items()))
UP_PROJ = "model.layers.1.mlp.up_proj"


def assert_loads_as(folder, oracle):
    with torch.no_grad():
        expected = oracle(torch.tensor([TOKENS])).logits[0]
    assert (all_logits(load(folder, backend="reference"), TOKENS) - expected).abs().max() < 1e-4


def open_checkpoint(folder):
    return Checkpoint.of(ModelFiles(str(folder)), {})


def read(folder, module=UP_PROJ, num_outputs=160, num_inputs=96, **name):
    name = WeightName(module.removeprefix("model."), **name)
    return open_checkpoint(folder).read_linear(name, 0, range(num_outputs), num_inputs).weight


def write(folder, config, tensors):
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    (folder / "tokenizer.json").touch()
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")


def change_tensors(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    path.unlink()
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)


def change_settings(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= changes
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_gives_the_logits_of_its_dequantized_weights(format, tmp_path):
    assert_loads_as(tmp_path, quantized(tmp_path, format))


def families_and_formats():
    formats = ["awq", "gptq-act-order", "compressed-mixed", "compressed-w8a8", "fp8-block", "modelopt-nvfp4"]
    quick = {
        "gpt2": ["gptq-act-order", "compressed-mixed", "fp8-block", "modelopt-nvfp4"],
        "phi3": ["awq", "fp8-block"],
        "mixtral": ["compressed-mixed"],
        "granitemoe": ["compressed-w8a8"],
        "gpt_oss": ["awq", "modelopt-nvfp4"],
        "qwen3_5": ["gptq-act-order"],
    }
    for variant in checkpoints.VARIANTS:
        for format in formats:
            is_quick = format in quick.get(variant, ())
            yield pytest.param(variant, format, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("variant", "format"), list(families_and_formats()))
def test_each_family_loads_quantized(variant, format, tmp_path):
    assert_loads_as(tmp_path, quantized(tmp_path, format, variant))


@pytest.mark.parametrize("module", MAKERS_CONFIGS)
def test_what_the_makers_own_code_packed_is_read_exactly(module, tmp_path):
    tensors = {name: tensor for name, tensor in load_file(MAKERS).items() if name.startswith(f"{module}.")}
    expected = tensors.pop(f"{module}.expected").float()
    write(tmp_path, json.loads(MAKERS_CONFIGS[module]), tensors)
    assert torch.equal(read(tmp_path, module, *expected.shape).dequantize(), expected)


@pytest.mark.parametrize("preset", ["W4A16_ASYM", "W8A8", "FP8_BLOCK", "FP8_DYNAMIC", "NVFP4A16", "MXFP4A16"])
def test_a_model_that_compressed_tensors_saved_loads(preset, tmp_path):
    sizes = checkpoints.ONE_LAYER | {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
    model = checkpoints.random_model("llama", sizes)
    config = QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, config, show_progress=False)
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            scheme.input_activations = None
            for name, value in quantized_tensors.quantization_parameters(
                module.weight, scheme.weights
            ).items():
                getattr(module, name).data.copy_(value)
    # It rounds its weights as it runs.
    with torch.no_grad():
        expected = model(torch.tensor([TOKENS])).logits[0]
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(checkpoints.save(tmp_path, model))
    assert isinstance(read(tmp_path, "layers.0.mlp.up_proj", 256, 128), GroupedWeight)
    assert (all_logits(load(tmp_path, backend="reference"), TOKENS) - expected).abs().max() < 1e-4


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("count", [1, 37, 64])
def test_fields_of_any_width_are_unpacked(bits, count):
    fields = torch.randint(2**bits, (3, count), generator=torch.Generator().manual_seed(0))
    words = pack_to_int32((fields - 2 ** (bits - 1)).to(torch.int8), bits)
    assert torch.equal(unpack_bits(words, bits, count), fields.to(torch.uint8))


@pytest.mark.parametrize("format", FORMATS)
def test_any_shard_has_the_form_and_the_values_of_the_whole(format, tmp_path):
    oracle = quantized(tmp_path, format)
    if format == "mxfp4":
        name = {"pattern": "layers.1.mlp.experts.gate_up_proj", "transposed": True, "expert": 3}
        expected = oracle.model.layers[1].mlp.experts.gate_up_proj[3].T
    else:
        name, expected = {"pattern": "layers.1.mlp.up_proj"}, oracle.model.layers[1].mlp.up_proj.weight
    checkpoint = open_checkpoint(tmp_path)
    whole = checkpoint.read_linear(WeightName(**name), 0, range(len(expected)), 96).weight
    # compressed-tensors divides by NVFP4's second scale, and a weight can only multiply.
    is_exact = "nvfp4" not in format and format != "compressed-mixed"
    assert torch.allclose(whole.dequantize(), expected, rtol=0 if is_exact else 3e-7, atol=0)
    for offset, stride, outputs in [
        (0, 1, range(64, 160)),
        (13, 1, range(3, 70)),
        (1, 2, range(5, 80)),
        (0, 2, range(0)),
        (3, 1, range(64, 64)),
        (0, 1, range(160, 160)),
    ]:
        shard = checkpoint.read_linear(
            WeightName(**name, offset=offset, stride=stride), 0, outputs, 96
        ).weight
        rows = offset + stride * torch.arange(outputs.start, outputs.stop)
        assert shard.has_form_of(whole) and torch.equal(shard.dequantize(), whole.dequantize()[rows])
    with pytest.raises(StartupError, match=r"config\.json contradicts"):
        checkpoint.read_linear(WeightName(**name), 0, range(64, len(expected) + 1), 96)
    with pytest.raises(StartupError, match=r"config\.json contradicts"):
        checkpoint.read_linear(WeightName(**name), 0, range(64), 64)


@pytest.mark.parametrize(
    ("format", "bits", "scales", "zero_point"),
    [
        ("awq", 4, [(torch.float16, 32)], PerGroup),
        ("awq-sym", 4, [(torch.float16, 32)], 8),
        ("gptq", 4, [(torch.float16, 32)], 8),
        ("gptq-8-bit", 8, [(torch.float16, 96)], 128),
        ("compressed-int4-act-order", 4, [(torch.bfloat16, 32)], 8),
        ("compressed-w8a8", 8, [(torch.bfloat16, 96)], 128),
        ("compressed-mxfp4", 4, [(torch.bfloat16, 32)], 0),
        ("modelopt-nvfp4", 4, [(torch.float8_e4m3fn, 16), (torch.float32, 96)], 0),
        ("fp8-block", 8, [(torch.float32, 64)], 0),
    ],
)
def test_weights_stay_as_small_as_in_the_file(format, bits, scales, zero_point, tmp_path):
    quantized(tmp_path, format)
    weight = read(tmp_path)
    assert (weight.bits, [(one.values.dtype, one.group_size) for one in weight.scales]) == (bits, scales)
    assert (
        isinstance(weight.zero_point, PerGroup) if zero_point is PerGroup else weight.zero_point == zero_point
    )
    assert (weight.input_order is not None) == ("act-order" in format)


def test_float16_matrices_are_codes_only_in_a_quantized_checkpoint(tmp_path):
    oracle = quantized(tmp_path, "awq")
    head = read(tmp_path, "lm_head", 311)
    assert head.codes.dtype == torch.float16 and torch.equal(dense(head), oracle.lm_head.weight)
    checkpoints.save(tmp_path / "floats", oracle.half())
    assert isinstance(read(tmp_path / "floats", "lm_head", 311), torch.Tensor)


def test_a_quantized_head_that_differs_wins_over_the_tie(tmp_path):
    oracle = quantized(tmp_path, "gptq-dynamic")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    assert_loads_as(tmp_path, oracle)


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
def test_the_tensors_of_a_weight_may_be_in_different_files(suffix, tmp_path):
    oracle = quantized(tmp_path, "gptq-act-order")
    tensors = load_file(tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    weight_map = {name: f"{index % 3}.{suffix}" for index, name in enumerate(sorted(tensors))}
    for shard in set(weight_map.values()):
        content = {name: tensors[name].clone() for name in tensors if weight_map[name] == shard}
        (torch.save if suffix == "bin" else save_file)(content, tmp_path / shard)
    index = "pytorch_model.bin" if suffix == "bin" else "model.safetensors"
    (tmp_path / f"{index}.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_loads_as(tmp_path, oracle)


def test_a_long_header_is_not_parsed_for_each_tensor(tmp_path, monkeypatch):
    quantized(tmp_path, "gptq", "qwen3_moe")
    opened = []
    monkeypatch.setattr(tensor_files, "safe_open", lambda *args: opened.append(args) or safe_open(*args))
    load(tmp_path, backend="reference")
    assert 1 <= len(opened) <= 3


@pytest.mark.parametrize("in_text_config", [False, True])
@pytest.mark.parametrize("format", ["gptq-dynamic", "compressed-mixed"])
def test_a_multimodal_model_loads_with_targets_that_the_file_spells_otherwise(
    format, in_text_config, tmp_path
):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = checkpoints.small_config(*aligned("mistral")).to_dict()
    config = transformers.AutoConfig.for_model("mistral3", text_config=text, vision_config=vision)
    config.tie_word_embeddings = False
    model_class = transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    checkpoints.save(tmp_path, checkpoints.randomize(model_class.from_config(config)))
    oracle = quantize_saved(tmp_path, format, model_class)
    assert any(name.startswith("language_model.model.") for name in load_file(tmp_path / "model.safetensors"))
    content = (tmp_path / "config.json").read_text()
    in_memory = r"model\\.language_model\\.layers\\.\\d+\\.self_attn"
    content, count = re.subn(r"(?<=:)\.\*(?=\\\\\.(v|\[kv\])_proj)", lambda _: in_memory, content)
    assert count == 1
    values = json.loads(content)
    if in_text_config:
        values["text_config"]["quantization_config"] = values.pop("quantization_config")
    (tmp_path / "config.json").write_text(json.dumps(values))
    assert_loads_as(tmp_path, oracle)


def test_modelopt_may_give_each_module_its_own_format(tmp_path):
    torch.manual_seed(0)
    makers = {"mlp.experts.0.up_proj": quantized_tensors.modelopt_nvfp4, "o_proj": quantized_tensors.fp8}
    made = {
        module: make(torch.randn(32, 64)) for module, make in (makers | {"other": makers["o_proj"]}).items()
    }
    layers = {"model.mlp.experts": {"quant_algo": "NVFP4"}, "model.o_proj": {"quant_algo": "FP8"}}
    tensors = {f"model.{module}.{part}": one for module in made for part, one in made[module][0].items()}
    write(tmp_path, {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}, tensors)
    for module in makers:
        assert torch.allclose(read(tmp_path, module, 32, 64).dequantize(), made[module][1], rtol=3e-7, atol=0)
    with pytest.raises(
        StartupError, match=r"model\.other is quantized, but `quantized_layers` does not list"
    ):
        read(tmp_path, "other", 32, 64)


@pytest.mark.parametrize("scale_part", ["weight_scale", "weight_scale_inv"])
@pytest.mark.parametrize("algorithm", ["FP8_PB_WO", "FP8_BLOCK_SCALES"])
def test_modelopt_has_two_names_for_fp8_blocks_and_for_their_scales(algorithm, scale_part, tmp_path):
    torch.manual_seed(0)
    parts, values = quantized_tensors.fp8(torch.randn(160, 256), (128, 128), scale_part)
    write(tmp_path, {"quant_algo": algorithm}, {f"{UP_PROJ}.{part}": one for part, one in parts.items()})
    assert torch.equal(read(tmp_path, num_inputs=256).dequantize(), values)


@pytest.mark.parametrize("shape", [(), (3,), (3, 1, 1), (3, 2, 1), (3, 8, 1)])
def test_stacked_fp8_experts_have_a_scale_for_all_for_each_for_each_half_or_for_each_output(shape, tmp_path):
    torch.manual_seed(0)
    codes, scales = torch.randn(3, 8, 32).to(torch.float8_e5m2), torch.rand(shape)
    write(tmp_path, {"quant_method": "fp8"}, {"e.gate_up_proj": codes, "e.gate_up_proj_scale_inv": scales})
    own = (scales[2] if shape else scales).reshape(-1, 1)
    expected = codes[2].float() * own.repeat_interleave(8 // len(own), 0)
    assert torch.equal(read(tmp_path, "e.gate_up_proj", 8, 32, expert=2).dequantize(), expected)


def test_stored_zero_points_hold_when_the_config_is_symmetric_by_default(tmp_path):
    oracle = quantized(tmp_path, "gptq-act-order")
    change_settings(tmp_path, sym=True)
    assert_loads_as(tmp_path, oracle)


def test_idle_tensors_of_early_compressed_tensors_are_accepted(tmp_path):
    oracle = quantized(tmp_path, "compressed-int4")
    idle = {"weight_zero_point": torch.zeros(160, 3, dtype=torch.int8), "weight_g_idx": torch.full((96,), -1)}
    change_tensors(
        tmp_path, lambda tensors: tensors.update({f"{UP_PROJ}.{part}": idle[part] for part in idle})
    )
    assert_loads_as(tmp_path, oracle)


def test_the_log_says_once_that_activation_scales_are_not_used(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    quantized(tmp_path, "modelopt-fp8")
    cache_scale = {"model.layers.0.self_attn.k_proj.k_scale": torch.tensor(1.0)}
    change_tensors(tmp_path, lambda tensors: tensors.update(cache_scale))
    load(tmp_path, backend="reference")
    assert caplog.text.count("are not used") == 1


@pytest.mark.parametrize(
    "format",
    [
        *(
            "awq",
            "gptq-act-order",
            "compressed-int4-asym",
            "compressed-int4-act-order",
            "compressed-w8a8-asym",
        ),
        *("compressed-nvfp4", "compressed-mxfp4", "fp8-block", "fbgemm-fp8", "modelopt-nvfp4"),
    ],
)
def test_a_tensor_that_is_missing_or_misshapen_or_mistyped_is_named(format, tmp_path):
    quantized(tmp_path, format)
    config = json.loads((tmp_path / "config.json").read_text()).get("quantization_config")
    tensors = load_file(tmp_path / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items() if name.startswith(UP_PROJ)}
    for name, tensor in tensors.items():
        others = {other: tensors[other] for other in tensors if other != name}
        wider = torch.cat([tensor.reshape(tensor.shape or 1)] * 2, -1)
        damaged = [others | {name: tensor.float().to(torch.int16)}]
        damaged += [] if name.endswith("bias") else [others | {name: wider}]
        damaged += [] if name.endswith(("bias", "shape", "qweight", "packed")) else [others]
        for content in damaged:
            write(tmp_path, config, content)
            # The codes say how many outputs there are.
            culprit = "scales" if content.get(name) is wider and name.endswith("qweight") else name
            with pytest.raises(StartupError, match=culprit.removeprefix("model.")):
                read(tmp_path)


@pytest.mark.parametrize(
    ("format", "part", "tensor", "message"),
    [
        ("gptq", "qzeros", torch.full((3, 20), -0x77777778, dtype=torch.int32), "gives zero points of 9"),
        ("gptq", "g_idx", torch.arange(96) % 2, "does not put 32 inputs in each group"),
        ("gptq", "lora_A", torch.ones(2), "which is no part of that weight in gptq"),
        ("compressed-int4", "weight_zero_point", torch.ones(20, 3, dtype=torch.int32), "is not zero"),
        ("fp8", "weight", torch.ones(160, 96), "weight_scale, which is no part of that weight in fp8"),
        ("modelopt-nvfp4", "pre_quant_scale", torch.ones(96), "scales a layer's inputs"),
        ("awq", "act.scales", torch.ones(160), "scales a layer's inputs"),
    ],
)
def test_a_tensor_that_would_change_results_is_refused(format, part, tensor, message, tmp_path):
    quantized(tmp_path, format)
    change_tensors(tmp_path, lambda tensors: tensors.update({f"{UP_PROJ}.{part}": tensor}))
    with pytest.raises(StartupError, match=f"{UP_PROJ}.*{message}"):
        load(tmp_path, backend="reference")


@pytest.mark.parametrize("format", ["awq", "compressed-int4", "mxfp4"])
def test_packed_tensors_are_refused_when_no_file_says_how(format, tmp_path):
    quantized(tmp_path, format)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": None}))
    with pytest.raises(
        StartupError, match=r"(qweight|packed|blocks) is stored as .* how the model was quantized"
    ):
        load(tmp_path, backend="reference")


def test_a_quantized_module_that_no_group_targets_is_named(tmp_path):
    quantized(tmp_path, "compressed-int4")
    change_settings(
        tmp_path, config_groups={"a": {"targets": ["re:.*attn"], "weights": quantized_tensors.INT4}}
    )
    with pytest.raises(StartupError, match=f"{UP_PROJ} is quantized, but none of `config_groups`"):
        read(tmp_path)
