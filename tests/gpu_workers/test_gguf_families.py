"""Transformers in float32 is the oracle, on the model that a file was written from."""

import random

import gguf
import numpy as np
import pytest
import torch

from gpu_workers.layers.weight import dense
from gpu_workers.models.checkpoint_formats import open_checkpoint
from gpu_workers.models.decoder_loader import DecoderLoader
from gpu_workers.models.registry import describe
from tests.support import checkpoints, gguf_variants
from tests.support.engines import all_logits, load
from tests.support.gguf_files import BLOCK_TYPES, random_tensor, rewrite, write_llama
from tokenline.errors import StartupError
from tokenline.runtime.model_files import ModelFiles

TOKENS = random.Random(0).choices(range(311), k=90)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A variant's file, and its model."""
    folder, models = tmp_path_factory.mktemp("gguf"), {}

    def write(variant):
        path = folder / f"{variant}.gguf"
        if variant not in models:
            models[variant] = gguf_variants.write_variant(path, variant)
        return path, models[variant]

    return write


def logits(path, **settings):
    return all_logits(load(path, backend="reference", **settings), TOKENS)


def error_against(oracle, path, **settings):
    with torch.no_grad():
        return (logits(path, **settings) - oracle(torch.tensor([TOKENS])).logits[0]).abs().max()


def tensors_of(path):
    return {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("variant", gguf_variants.VARIANTS)
def test_each_family_matches(variant, written, caplog):
    path, oracle = written(variant)
    assert error_against(oracle, path) < 1e-4
    assert not [record for record in caplog.records if record.name.startswith("gpu_workers")]


class Packer:
    """Keeps the values of everything that it is given."""

    device, dtype, has_window_blocks = torch.device("cpu"), torch.float32, False

    def __init__(self):
        self.values = []

    def pack(self, fused):
        for linear in filter(None, [fused.proj, fused.up_proj]):
            self.values += [dense(linear.weight).float(), linear.bias]
        return fused

    pack_router = pack

    def pack_experts(self, experts, top_k):
        return list(map(self.pack, experts))


def shard_values(model, rank, num_ranks):
    files, packer = ModelFiles(str(model)), Packer()
    architecture = describe(files.config)
    DecoderLoader(architecture, open_checkpoint(files, architecture), packer, rank, num_ranks).load()
    return packer.values


@pytest.mark.parametrize("variant", ["llama", "phi3", "qwen3_5_moe", "gemma4-moe", "gpt_oss", "lfm2", "gpt2"])
def test_each_rank_gets_the_shards_that_it_gets_from_safetensors(variant, written, tmp_path):
    path, model = written(variant)
    checkpoints.save(tmp_path, model)
    # The last of four has no heads.
    for rank, num_ranks in [(1, 2), (1, 4), (3, 4)]:
        expected = shard_values(tmp_path, rank, num_ranks)
        torch.testing.assert_close(shard_values(path, rank, num_ranks), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("num_experts", "tied"), [(0, True), (3, False)])
def test_a_file_of_many_types_is_the_model_of_its_dequantized_weights(num_experts, tied, tmp_path):
    suffix = "_exps" if num_experts else ""
    roles = [
        "attn_q",
        "attn_k",
        "attn_v",
        "attn_output",
        *(f"ffn_{to}{suffix}" for to in ("gate", "up", "down")),
    ]
    names = [f"blk.{index}.{role}" for index in range(2) for role in roles]
    types = dict(zip(names, BLOCK_TYPES, strict=True)) | {"token_embd": "Q6_K", "output": "F16"}
    path = write_llama(tmp_path / "a.gguf", types=types, num_experts=num_experts, tied=tied)
    expected = logits(rewrite(path, tmp_path / "b.gguf", dequantize=True))
    assert expected.std() > 0.1 and (logits(path) - expected).abs().max() < 1e-4


@pytest.mark.parametrize("type_name", ["Q4_0", "F16", "BF16"])
def test_a_quantized_delta_nets_reordered_inputs_are_put_back(type_name, tmp_path, written):
    source, rng = written("qwen3_5")[0], np.random.default_rng(0)
    # Value heads of 16, so that a block of 32 holds two.
    qkv_width, tensors = 2 * 3 * 13 + 96, {}
    for prefix in ("blk.0", "blk.2"):
        tensors |= {
            f"{prefix}.attn_qkv.weight": rng.normal(0, 0.1, (qkv_width, 90)),
            f"{prefix}.attn_gate.weight": rng.normal(0, 0.1, (96, 90)),
            f"{prefix}.ssm_conv1d.weight": rng.normal(0, 0.5, (qkv_width, 4)),
            f"{prefix}.ssm_norm.weight": np.ones(16),
            f"{prefix}.ssm_out.weight": random_tensor(rng, (90, 96), type_name),
        }
    path = rewrite(source, tmp_path / "a.gguf", {"qwen35.ssm.inner_size": 96}, tensors)
    assert (logits(path) - logits(rewrite(path, tmp_path / "b.gguf", dequantize=True))).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("variant", "fused", "parts", "axis"),
    [
        ("llama", "attn_qkv", ["attn_q", "attn_k", "attn_v"], 0),
        ("qwen3_5", "attn_qkv_gate", ["attn_qkv", "attn_gate"], 0),
        ("qwen3_5", "ssm_beta_alpha", ["ssm_beta", "ssm_alpha"], 0),
        ("gpt_oss", "ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"], 1),
    ],
)
def test_fused_matrices_load(variant, fused, parts, axis, written, tmp_path):
    path, oracle = written(variant)
    tensors, changes = tensors_of(path), {}
    for ending in ("weight", "bias"):
        names = [f"blk.0.{part}.{ending}" for part in parts]
        if names[0] in tensors:
            changes |= dict.fromkeys(names)
            changes[f"blk.0.{fused}.{ending}"] = np.concatenate([tensors[name] for name in names], axis)
    assert changes and error_against(oracle, rewrite(path, tmp_path / "a.gguf", tensors=changes)) < 1e-4


def test_nvfp4_is_multiplied_by_the_scale_of_its_matrix_or_its_expert(tmp_path):
    path = write_llama(tmp_path / "a.gguf", "NVFP4", num_experts=3, num_layers=1)
    values = tensors_of(floats := rewrite(path, tmp_path / "floats.gguf", dequantize=True))
    scales = {"blk.0.attn_v": np.array([0.3]), "blk.0.ffn_up_exps": np.array([0.5, 1.7, 3.0])}
    scaled = {f"{stem}.weight": (values[f"{stem}.weight"].T * one).T for stem, one in scales.items()}
    stored = {f"{stem}.{ending}": one for stem, one in scales.items() for ending in ("scale", "input_scale")}
    expected = logits(rewrite(floats, tmp_path / "b.gguf", tensors=scaled))
    assert (logits(rewrite(path, tmp_path / "c.gguf", tensors=stored)) - expected).abs().max() < 1e-4


def test_layers_that_predict_several_tokens_are_left_out(written, tmp_path):
    path, oracle = written("glm4_moe")
    metadata = {"glm4moe.block_count": 4, "glm4moe.nextn_predict_layers": 1}
    tensors = {"blk.3.nextn.eh_proj.weight": random_tensor(np.random.default_rng(0), (2, 256), "IQ2_XXS")}
    assert error_against(oracle, rewrite(path, tmp_path / "a.gguf", metadata, tensors)) < 1e-4


def test_the_keys_of_a_layer_that_reads_anothers_are_left_out(written, tmp_path):
    path, oracle = written("gemma4")
    tensors = {"blk.3.attn_k.weight": np.ones((30, 90)), "blk.3.attn_k_norm.weight": np.ones(10)}
    assert error_against(oracle, rewrite(path, tmp_path / "a.gguf", tensors=tensors)) < 1e-4


def test_learned_positions_load_under_a_lower_limit(written):
    path, oracle = written("gpt2")
    assert error_against(oracle, path, max_total_tokens=128) < 1e-4


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("blk.1.attn_q_norm.weight", np.ones(32), "is not one that Tokenline knows for this architecture"),
        ("blk.2.attn_norm.weight", np.ones(256), "is not one that Tokenline knows"),
        ("blk.1.attn_q.scale", np.ones(1), "is not one that Tokenline knows"),
        ("blk.1.ffn_down.weight", None, "has no tensor"),
        ("blk.1.attn_k.weight", np.ones((256, 256)), r"shape \[256, 256\], but .* implies \[128, 256\]"),
        ("blk.1.attn_k.bias", np.ones(127), r"shape \[127\]"),
        (
            "blk.1.attn_v.weight",
            random_tensor(np.random.default_rng(0), (128, 256), "IQ2_XXS"),
            "has the type IQ2_XXS, which is not supported. These are: F32",
        ),
    ],
)
def test_a_wrong_tensor_is_named_before_any_is_read(name, tensor, message, tmp_path):
    path = rewrite(write_llama(tmp_path / "a.gguf"), tmp_path / "b.gguf", tensors={name: tensor})
    files = ModelFiles(str(path))
    with pytest.raises(StartupError, match=message) as raised:
        open_checkpoint(files, describe(files.config))
    assert name in str(raised.value) and str(path) in str(raised.value)


def test_a_count_far_beyond_the_tensors_is_refused(written, tmp_path):
    path = rewrite(written("mixtral")[0], tmp_path / "a.gguf", {"llama.expert_count": 10_000})
    with pytest.raises(StartupError, match=r"describes [\d,]+ weights, but its tensors hold"):
        load(path)


def test_gemma_3s_vision_tower_is_left_out(written, tmp_path):
    path, oracle = written("gemma3")
    tensors = {"v.blk.0.attn_q.weight": np.ones((4, 4)), "mm.mm_soft_emb_norm.weight": np.ones(4)}
    assert error_against(oracle, rewrite(path, tmp_path / "a.gguf", tensors=tensors)) < 1e-4


def test_experts_with_a_tensor_each_load(written, tmp_path):
    path, oracle = written("mixtral")
    changes = {}
    for name, stack in tensors_of(path).items():
        if "_exps" in name:
            changes[name] = None
            changes |= {name.replace("_exps", f".{index}"): one for index, one in enumerate(stack)}
    assert error_against(oracle, rewrite(path, tmp_path / "a.gguf", tensors=changes)) < 1e-4
