"""Which files a model's weights come from, on the kernels and on the fallback."""

import json
import os

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from gpu_workers.weights import tensor_files
from tests.support import checkpoints
from tests.support.engines import all_logits, load
from tokenline.errors import StartupError

TOKENS = list(range(5, 45))
LLAMA = checkpoints.VARIANTS["llama"][1]
MODELS = {
    "kernels": ("llama", LLAMA),
    "fallback": ("llama", LLAMA | {"hidden_act": "relu"}),
    **{name: checkpoints.VARIANTS[name] for name in ("gptj", "gpt2", "llama3", "qwen3_moe")},
}
on_both_paths = pytest.mark.parametrize("name", ["kernels", "fallback"])
in_both_formats = pytest.mark.parametrize("zipped", [True, False])


@pytest.fixture(autouse=True)
def fallback_in_float32(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)


def saved(folder, name, **options):
    model = checkpoints.random_model(*MODELS[name])
    checkpoints.save(folder, model, **options)
    return model


def assert_loads_as(folder, oracle):
    with torch.no_grad():
        expected = oracle(torch.tensor([TOKENS])).logits[0]
    assert (all_logits(load(folder, backend="reference"), TOKENS) - expected).abs().max() < 1e-4


def save_pickled(folder, tensors, zipped=True, num_shards=1):
    (folder / "model.safetensors").unlink(missing_ok=True)
    names = [f"pytorch_model-{index}.bin" for index in range(num_shards)]
    if num_shards == 1:
        torch.save(tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
        return folder / "pytorch_model.bin"
    weight_map = {tensor: names[index % num_shards] for index, tensor in enumerate(tensors)}
    for shard in names:
        content = {tensor: tensors[tensor] for tensor in tensors if weight_map[tensor] == shard}
        torch.save(content, folder / shard, _use_new_zipfile_serialization=zipped)
    index = folder / "pytorch_model.bin.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return index


@on_both_paths
@pytest.mark.parametrize("shard_sizes", [("100KB", "1GB"), ("1GB", "100KB"), ("100KB", "200KB")])
def test_a_folder_that_was_saved_to_twice_loads_as_in_transformers(name, shard_sizes, tmp_path, caplog):
    model = saved(tmp_path, name, max_shard_size=shard_sizes[0])
    model.lm_head.weight.data *= 2
    model.save_pretrained(tmp_path, max_shard_size=shard_sizes[1])
    assert_loads_as(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    assert ("the shards are not loaded" in caplog.text) == (shard_sizes[0] == "1GB")


@in_both_formats
@pytest.mark.parametrize("num_shards", [1, 3])
@pytest.mark.parametrize("name", MODELS)
def test_pickled_weights_load(name, num_shards, zipped, tmp_path):
    model = saved(tmp_path, name)
    # Older versions stored their masks, and some scripts save parameters.
    extras = {"transformer.h.0.attn.bias": torch.ones(4, 4, dtype=torch.bool)}
    save_pickled(tmp_path, model.state_dict(keep_vars=True) | extras, zipped, num_shards)
    assert_loads_as(tmp_path, model)


def test_pickled_weights_give_the_same_bits_however_they_are_laid_out(tmp_path, monkeypatch):
    tensors = saved(tmp_path, "gptj").state_dict()
    expected = all_logits(load(tmp_path), TOKENS)
    save_pickled(tmp_path, {name: tensor.t().contiguous().t() for name, tensor in tensors.items()})
    monkeypatch.setattr(tensor_files, "_MAX_MAPPED_BYTES", 50_000)
    assert torch.equal(all_logits(load(tmp_path), TOKENS), expected)


@in_both_formats
def test_a_pickle_is_not_loaded_again_for_each_tensor(zipped, tmp_path, monkeypatch):
    save_pickled(tmp_path, saved(tmp_path, "kernels").state_dict(), zipped, num_shards=3)
    paths, torch_load = [], torch.load
    monkeypatch.setattr(torch, "load", lambda path, *a, **k: paths.append(path) or torch_load(path, *a, **k))
    load(tmp_path)
    assert len(paths) == 3


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@on_both_paths
@in_both_formats
def test_code_in_a_pickle_never_runs(name, zipped, tmp_path):
    save_pickled(tmp_path, saved(tmp_path, name).state_dict() | {"x": MakesFolder(tmp_path / "ran")}, zipped)
    with pytest.raises(StartupError, match=r"pytorch_model\.bin holds more than tensors"):
        load(tmp_path, trust_remote_code=True)
    assert not (tmp_path / "ran").exists()


@on_both_paths
@pytest.mark.parametrize("form", ["zip", "old", "safetensors"])
def test_a_truncated_file_is_named(name, form, tmp_path):
    tensors, path = saved(tmp_path, name).state_dict(), tmp_path / "model.safetensors"
    if form != "safetensors":
        path = save_pickled(tmp_path, tensors, zipped=form == "zip")
    content = path.read_bytes()
    for length in (0, 3, 20, 700, len(content) // 2, len(content) - 1):
        path.write_bytes(content[:length])
        with pytest.raises(StartupError, match=path.name):
            load(tmp_path)


@on_both_paths
def test_a_pickle_of_something_else_is_named(name, tmp_path):
    tensors = saved(tmp_path, name).state_dict()
    for content in ({"model": tensors, "epoch": 3}, list(tensors.values())):
        save_pickled(tmp_path, content)
        with pytest.raises(StartupError, match="does not hold a model's `state_dict`"):
            load(tmp_path)


@on_both_paths
@pytest.mark.parametrize("pickled", [False, True])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
def test_quantized_tensors_are_refused_when_no_file_says_so(name, pickled, dtype, tmp_path):
    saved(tmp_path, name)
    tensors, tensor = load_file(tmp_path / "model.safetensors"), "model.layers.1.mlp.up_proj.weight"
    tensors[tensor] = tensors[tensor].to(dtype)
    if pickled:
        save_pickled(tmp_path, tensors)
    else:
        save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=f"{tensor} is stored as {str(dtype).removeprefix('torch.')}"):
        load(tmp_path)


@pytest.mark.parametrize("content", [{"quantization": {"quant_algo": "FP8"}}, {"quant_algo": "NVFP4"}])
def test_the_fallback_refuses_a_quantized_model_before_weights_or_memory_matter(content, tmp_path):
    family, sizes = MODELS["fallback"]
    checkpoints.save(tmp_path, checkpoints.small_config(family, sizes | {"intermediate_size": 10**10}))
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(content))
    with pytest.raises(StartupError, match=r"`hidden_act`: 'relu' .* quantized with modelopt"):
        load(tmp_path)


@on_both_paths
def test_config_json_may_say_that_only_the_cache_is_quantized(name, tmp_path):
    model = checkpoints.random_model(*MODELS[name])
    cache = {"num_bits": 8, "type": "float"}
    model.config.quantization_config = {"quant_method": "compressed-tensors", "kv_cache_scheme": cache}
    assert_loads_as(checkpoints.save(tmp_path, model), model)


def test_hf_quant_config_may_say_that_the_weights_are_not_quantized(tmp_path):
    model = saved(tmp_path, "kernels")
    content = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(content))
    assert_loads_as(tmp_path, model)
