"""Files that llama.cpp's own converter and programs wrote, against Transformers on their source.

LLAMA_CPP_SOURCE and LLAMA_CPP_BIN name the `source` and `programs/bin` of scripts/install-llama-cpp.
"""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from gpu_workers.models.registry import describe
from tests.support import checkpoints, gguf_variants
from tests.support.engines import all_logits, load
from tests.support.gguf_files import rewrite, tokenizer_metadata
from tokenline.errors import StartupError
from tokenline.runtime.model_files import ModelFiles

VOCAB_SIZE = 311
TOKENS = random.Random(0).choices(range(VOCAB_SIZE), k=150)
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2}
# The converter knows Gemma 4's unified model only inside its multimodal one.
TEXT_VARIANTS = [variant for variant in gguf_variants.VARIANTS if variant != "gemma4-unified"]


@pytest.fixture(scope="module")
def convert():
    command = [sys.executable, Path(__file__).with_name("run_converter.py"), os.environ["LLAMA_CPP_SOURCE"]]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def run(folder, *options, outtype="f32"):
            path = folder / f"{outtype}.gguf"
            # It cuts Gemma's embedding to the tokenizer's size.
            tokenizer = {"model": {"vocab": list(range(VOCAB_SIZE))}, "added_tokens": []}
            (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
            if "qwen3_5" in (folder / "config.json").read_text():
                options = (*options, "--no-mtp")
            arguments = [str(folder), "--outfile", str(path), "--outtype", outtype, *options]
            task = {"tokenizer": tokenizer_metadata(VOCAB_SIZE), "arguments": arguments}
            print(json.dumps(task), file=process.stdin, flush=True)
            error = json.loads(process.stdout.readline())
            assert error is None, error
            return path

        yield run


def run_program(name, *arguments):
    command = [Path(os.environ["LLAMA_CPP_BIN"]) / name, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=120)
    assert result.returncode == 0, result.stderr[-2000:]


def saved(folder, variant, **changes):
    model = gguf_variants.random_model(variant, **changes)
    model.save_pretrained(folder)
    return model


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def logits(path, **settings):
    return all_logits(load(path, backend="reference", **settings), TOKENS)


def error_against(oracle, path):
    with torch.no_grad():
        return (logits(path) - oracle(torch.tensor([TOKENS])).logits[0]).abs().max()


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
def test_each_family_matches(variant, convert, tmp_path, caplog):
    oracle = saved(tmp_path, variant)
    assert error_against(oracle, convert(tmp_path)) < 1e-4
    assert not [record for record in caplog.records if record.name.startswith("gpu_workers")]


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
def test_the_quick_tests_files_are_like_the_converters(variant, convert, tmp_path):
    gguf_variants.write_variant(ours := tmp_path / "ours.gguf", variant).save_pretrained(tmp_path)
    theirs = convert(tmp_path)
    our_tensors, their_tensors = (
        {tensor.name: tensor.data.squeeze() for tensor in gguf.GGUFReader(path).tensors}
        for path in (ours, theirs)
    )
    # Ours has the older layout, in which these are apart.
    fused = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
    for name, expected in their_tensors.items():
        role = name.split(".")[-2]
        parts = [our_tensors.pop(name.replace(role, part)) for part in fused.get(role, [role])]
        np.testing.assert_allclose(np.concatenate(parts) if parts[1:] else parts[0], expected, rtol=1e-5)
    assert not our_tensors


@pytest.mark.parametrize(
    ("variant", "option"),
    [
        *((variant, "--fuse-qkv") for variant in ("llama", "qwen3", "gemma4", "olmo3", "gpt_oss")),
        ("qwen3_5_moe", "--fuse-gate-up-exps"),
    ],
)
def test_fused_matrices_match(variant, option, convert, tmp_path):
    oracle = saved(tmp_path, variant)
    assert error_against(oracle, convert(tmp_path, option)) < 1e-4


_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 6.25, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}}),
        ("qwen3", {"rope_parameters": _YARN | {"attention_factor": 1.5, "beta_fast": 8.0, "beta_slow": 2.0}}),
        ("qwen3", {"rope_parameters": _YARN | {"truncate": False}}),
        ("phi3", {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}, "sliding_window": None}),
        ("gemma3", {"num_hidden_layers": 62, "query_pre_attn_scalar": 10}),
        (
            "gemma4",
            {"attention_k_eq_v": False, "num_global_key_value_heads": None, "num_kv_shared_layers": 0},
        ),
        ("qwen3_5", {"linear_num_value_heads": 3}),
        ("qwen3_5", {"linear_num_value_heads": 12, "tie_word_embeddings": True}),
        ("glm4_moe", {"use_qk_norm": False, "n_group": 1, "topk_group": 1, "norm_topk_prob": False}),
    ],
)
def test_other_configs_match(variant, changes, convert, tmp_path):
    oracle = saved(tmp_path, variant, **changes)
    assert error_against(oracle, convert(tmp_path)) < 1e-3


def test_olmo_2_matches(convert, tmp_path):
    oracle = checkpoints.random_model("olmo2", checkpoints.VARIANTS["llama"][1] | {"attention_bias": False})
    oracle.save_pretrained(tmp_path)
    assert error_against(oracle, convert(tmp_path)) < 1e-4


@pytest.mark.parametrize(
    ("wrapper", "variant"),
    [
        ("mistral3", "mistral"),
        ("mistral3", "ministral3"),
        ("gemma3", "gemma3"),
        ("gemma4", "gemma4-moe"),
        ("gemma4_unified", "gemma4-unified"),
        ("qwen3_5", "qwen3_5"),
        ("qwen3_5_moe", "qwen3_5_moe"),
    ],
)
def test_the_language_model_of_a_multimodal_one_matches(wrapper, variant, convert, tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision |= {"depth": 1, "num_heads": 1, "out_hidden_size": 90, "head_dim": 16, "num_key_value_heads": 1}
    text = gguf_variants.random_model(variant).config.to_dict() | {"pad_token_id": 0}
    if wrapper == "gemma3":
        # Transformers forgets it inside this wrapper.
        text["final_logit_softcapping"] = None
    config = transformers.AutoConfig.for_model(wrapper, text_config=text, vision_config=vision)
    oracle = checkpoints.randomize(transformers.AutoModelForImageTextToText.from_config(config))
    oracle.save_pretrained(tmp_path)
    assert error_against(oracle, convert(tmp_path)) < 1e-4


def test_a_layer_that_predicts_several_tokens_is_left_out(convert, tmp_path):
    oracle = saved(tmp_path, "glm4_moe")
    tensors = load_file(tmp_path / "model.safetensors")
    extra = {name.replace("layers.2.", "layers.3."): one.clone() for name, one in tensors.items()}
    extra["model.layers.3.eh_proj.weight"] = torch.ones(90, 180)
    save_file(extra | tensors, tmp_path / "model.safetensors")
    change_config(tmp_path, num_nextn_predict_layers=1)
    path = convert(tmp_path)
    assert "blk.3.nextn.eh_proj.weight" in ModelFiles(str(path)).gguf.tensors
    assert error_against(oracle, path) < 1e-4


@pytest.mark.parametrize("outtype", ["bf16", "f16"])
def test_sixteen_bit_files_match(outtype, convert, tmp_path):
    oracle = saved(tmp_path, "qwen3_5_moe")
    assert error_against(oracle, convert(tmp_path, outtype=outtype)) < 1e-4


def test_an_nvfp4_checkpoint_matches(convert, tmp_path):
    oracle = saved(tmp_path, "llama", **WIDE)
    tensors = load_file(tmp_path / "model.safetensors")
    e2m1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
    for name, weight in oracle.state_dict().items():
        if name.endswith("_proj.weight"):
            codes, whole = torch.randint(16, weight.shape, dtype=torch.uint8), torch.rand(()) / 200 + 0.005
            scales = (torch.rand(len(weight), weight.shape[1] // 16) * 3).to(torch.float8_e4m3fn)
            weight.copy_(e2m1[codes.long()] * scales.float().repeat_interleave(16, 1) * whole)
            tensors[name] = codes[:, ::2] | codes[:, 1::2] << 4
            tensors |= {f"{name}_scale": scales, f"{name}_scale_2": whole}
            tensors[name.replace(".weight", ".input_scale")] = torch.tensor(0.3)
    save_file(tensors, tmp_path / "model.safetensors")
    change_config(tmp_path, quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4"})
    assert error_against(oracle, convert(tmp_path)) < 1e-4


_WIDE_EXPERTS = WIDE | {"head_dim": 32, "moe_intermediate_size": 256, "num_experts": 4}
_WIDE_DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_value_head_dim": 64}
_MIXES = [
    "Q8_0",
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "Q2_K",
    "Q3_K_M",
    "Q4_K_M",
    "Q5_K_M",
    "Q6_K",
    "IQ4_NL",
    "IQ4_XS",
]


@pytest.mark.parametrize(
    ("variant", "changes", "mix"),
    [
        *(("llama3", WIDE | {"head_dim": 32}, mix) for mix in _MIXES),
        ("qwen3_moe", _WIDE_EXPERTS, "Q4_K_M"),
        ("qwen3_5_moe", _WIDE_EXPERTS | _WIDE_DELTA_NET | {"shared_expert_intermediate_size": 256}, "Q4_K_M"),
        ("gpt_oss", WIDE | {"head_dim": 32}, "MXFP4_MOE"),
        ("gpt2", {"n_embd": 256, "n_head": 4, "n_inner": None}, "Q5_K_M"),
    ],
)
def test_a_quantized_file_is_the_model_of_its_dequantized_weights(variant, changes, mix, convert, tmp_path):
    saved(tmp_path, variant, **changes)
    source, path = convert(tmp_path), tmp_path / "quantized.gguf"
    run_program("llama-quantize", source, path, mix, "1")
    assert path.stat().st_size < source.stat().st_size / 3
    assert (
        logits(path) - logits(rewrite(path, tmp_path / "floats.gguf", dequantize=True))
    ).abs().max() < 1e-3


def test_a_split_file_matches(convert, tmp_path):
    oracle = saved(tmp_path, "llama3")
    run_program("llama-gguf-split", "--split-max-tensors", "11", convert(tmp_path), tmp_path / "part")
    assert error_against(oracle, tmp_path / "part-00001-of-00003.gguf") < 1e-4


def test_a_ternary_file_is_refused(convert, tmp_path):
    saved(tmp_path, "llama", **WIDE)
    with pytest.raises(StartupError, match=r"blk\.0\.\w+\.weight in .* has the type TQ2_0"):
        load(convert(tmp_path, outtype="tq2_0"))


def test_a_rotary_embedding_whose_factors_the_converter_dropped_is_refused(convert, tmp_path):
    checkpoints.variant(tmp_path, "qwen2-longrope")
    with pytest.raises(StartupError, match=r"`qwen2\.rope\.scaling\.type` .* is 'longrope' with no tensors"):
        describe(ModelFiles(str(convert(tmp_path))).config)
