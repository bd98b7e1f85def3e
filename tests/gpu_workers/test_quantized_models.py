"""Whole quantized models on the CPU kernels. The readers' own tests check the reference back end."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from gpu_workers import memory
from tests.support import checkpoints, gguf_files, quantized_checkpoints, quantized_models
from tests.support.engines import all_logits, load
from tokenline.errors import StartupError
from tokenline.runtime.model_files import ModelFiles

TOKENS = list(range(5, 90))


def linear_of_rounded_rows(rows, weight, bias, linear=functional.linear):
    blocks = rows.unflatten(-1, (-1, 32))
    steps = blocks.abs().amax(-1, keepdim=True) / 127
    return linear(((blocks / steps).round().nan_to_num() * steps).flatten(-2), weight, bias)


@pytest.mark.parametrize("name", quantized_models.parameters())
def test_the_kernels_differ_from_the_dequantized_model_only_as_8_bit_rows_do(name, tmp_path, monkeypatch):
    source = quantized_models.write(tmp_path, name)
    reference = load(source, backend="reference")
    expected = all_logits(reference, TOKENS)

    def error_of(model):
        return ((all_logits(model, TOKENS) - expected).norm(dim=1) / expected.norm(dim=1)).median()

    # Random experts and hybrids magnify any rounding, so no one bound suits all models.
    monkeypatch.setattr(functional, "linear", linear_of_rounded_rows)
    assert error_of(load(source)) < 2 * error_of(reference)


@pytest.mark.parametrize("type_name", [*gguf_files.BLOCK_TYPES, "F16"])
def test_a_gguf_files_weights_stay_packed(type_name, tmp_path):
    path = gguf_files.write_llama(tmp_path / "model.gguf", type_name, vocab_size=320)
    stored = sum(tensor.num_bytes for tensor in ModelFiles(str(path)).gguf.tensors.values())
    assert 0.9 < load(path).weights.weight_bytes / stored < 1.1


@pytest.mark.parametrize("format", ["awq", "gptq-act-order", "compressed-nvfp4", "fp8-block"])
def test_a_checkpoints_weights_stay_packed(format, tmp_path):
    sizes = {"vocab_size": 320, "hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
    checkpoints.save(tmp_path, checkpoints.random_model("llama", checkpoints.ONE_LAYER | sizes))
    quantized_checkpoints.quantize_saved(tmp_path, format)
    assert 0.9 < load(tmp_path).weights.weight_bytes / (tmp_path / "model.safetensors").stat().st_size < 1.1


def test_memory_is_checked_against_the_file_and_not_the_dequantized_weights(tmp_path, monkeypatch):
    path = gguf_files.write_llama(tmp_path / "model.gguf")
    monkeypatch.setattr(memory, "available_bytes", lambda: 2 * path.stat().st_size)
    assert load(path, kv_cache_tokens=64).weights.weight_bytes < path.stat().st_size * 1.1
    monkeypatch.setattr(memory, "available_bytes", lambda: path.stat().st_size // 2)
    with pytest.raises(StartupError, match="needs 1 MB for its weights"):
        load(path)


@pytest.mark.parametrize(("name", "format"), [("Q4_0", "gguf"), ("awq", "awq")])
def test_quantize_may_name_the_files_format_and_no_other(name, format, tmp_path):
    source = quantized_models.write(tmp_path, name)
    assert load(source, quantize=format).fingerprint == load(source).fingerprint
    for other in ("int8", "int4", "gptq"):
        with pytest.raises(StartupError, match=f"already quantized, as {format}. Remove --quantize {other}"):
            load(source, quantize=other)


def test_float16_which_vllm_asks_for_with_awq_changes_nothing(tmp_path, caplog):
    source = quantized_models.write(tmp_path, "awq")
    halves = load(source, quantize="awq", dtype="float16")
    assert "--dtype float16 has no effect" in caplog.text
    assert torch.equal(all_logits(halves, TOKENS), all_logits(load(source), TOKENS))


def test_a_format_is_not_made_at_load(tiny_model):
    with pytest.raises(StartupError, match=r"is not quantized as fp8.* --quantize int8 or int4"):
        load(tiny_model, quantize="fp8")


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_a_gguf_file_of_floats_can_be_rounded_at_load(quantize, tmp_path):
    halves = gguf_files.write_llama(tmp_path / "f16.gguf", "F16")
    floats = gguf_files.rewrite(halves, tmp_path / "f32.gguf", dequantize=True)
    rounded = load(halves, quantize=quantize)
    assert rounded.weights.weight_bytes < 0.55 * halves.stat().st_size
    assert (
        all_logits(rounded, TOKENS) - all_logits(load(floats, quantize=quantize), TOKENS)
    ).abs().max() < 0.1


@pytest.mark.parametrize(
    ("format", "part", "groups"),
    [
        ("gptq-act-order", "g_idx", torch.arange(96) // 64),
        ("compressed-int4-act-order", "weight_g_idx", torch.arange(96) // 32),
        ("compressed-int4-act-order", "weight_g_idx", torch.full((96,), -1)),
    ],
)
def test_act_order_may_leave_some_experts_in_order(format, part, groups, tmp_path):
    """As when no token of the calibration set chose them."""
    quantized_checkpoints.quantized(tmp_path, format, "qwen3_moe")
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    for name in tensors:
        if ".experts.3." in name and name.endswith(part):
            tensors[name] = groups.int()
    save_file(tensors, tmp_path / "model.safetensors")
    expected = all_logits(load(tmp_path, backend="reference"), TOKENS)
    errors = (all_logits(load(tmp_path), TOKENS) - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.median() < 0.1


def test_experts_of_which_only_some_are_quantized_are_refused(tmp_path):
    quantized_checkpoints.quantized(tmp_path, "fp8", "qwen3_moe")
    tensors, module = load_file(tmp_path / "model.safetensors"), "model.layers.0.mlp.experts.3.down_proj"
    floats = {name: tensor.clone() for name, tensor in tensors.items() if not name.startswith(module)}
    save_file(
        floats | {f"{module}.weight": tensors[f"{module}.weight"].bfloat16()}, tmp_path / "model.safetensors"
    )
    with pytest.raises(StartupError, match="only some of them are quantized"):
        load(tmp_path)
