"""Transformers in float32 is the oracle."""

import json
import random

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file, save_model

from gpu_workers.layers.rotary import RotaryEmbedding
from tests.support import checkpoints
from tests.support.engines import CPU_BACKENDS, all_logits, generate, job, load
from tokenline.errors import StartupError

TOKENS = random.Random(0).choices(range(311), k=150)
# Gemma 4 does not scale its attention scores down, and DeltaNet normalises outputs that are near zero.
SENSITIVE_TO_ROUNDING = ("gemma4", "qwen3_5")
# The limits that docs/models.md states.
LOGPROB_TOLERANCE = {checkpoints.SMOL: 0.1, checkpoints.GPT2: 0.2}


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def oracle_logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0]


@pytest.mark.parametrize("variant", checkpoints.VARIANTS)
def test_each_family_matches_on_every_back_end(variant, tmp_path, caplog):
    oracle = checkpoints.variant(tmp_path, variant)
    expected = oracle_logits(oracle, TOKENS)
    has_experts = any("experts" in name for name in oracle.state_dict())
    for backend in ["reference", *CPU_BACKENDS]:
        errors = (all_logits(load(tmp_path, backend=backend), TOKENS) - expected).abs().amax(1)
        if backend == "reference":
            assert errors.max() < 1e-4
        else:
            # Rounding to bf16 sends a few tokens, whose best experts nearly tie, to another.
            error = 2 * errors.median() if has_experts else errors.max()
            assert error < (0.25 if variant.startswith(SENSITIVE_TO_ROUNDING) else 0.08), backend
    assert not [record for record in caplog.records if record.name.startswith("gpu_workers")]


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
@pytest.mark.parametrize("original_names", [True, False])
def test_the_language_model_inside_a_multimodal_one_loads(wrapper, variant, original_names, tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision |= {"depth": 1, "num_heads": 1, "out_hidden_size": 90, "head_dim": 16, "num_key_value_heads": 1}
    text = checkpoints.small_config(*checkpoints.VARIANTS[variant]).to_dict() | {"pad_token_id": 0}
    if wrapper == "gemma3":
        # Transformers forgets it inside this wrapper. No published Gemma 3 has one.
        text["final_logit_softcapping"] = None
    config = transformers.AutoConfig.for_model(wrapper, text_config=text, vision_config=vision)
    oracle = checkpoints.randomize(transformers.AutoModelForImageTextToText.from_config(config))
    checkpoints.save(tmp_path, oracle, save_original_format=original_names)
    assert (
        all_logits(load(tmp_path, backend="reference"), TOKENS) - oracle_logits(oracle, TOKENS)
    ).abs().max() < 1e-4


@pytest.mark.parametrize("variant", ["mixtral", "qwen3_moe", "granitemoe", "glm4_moe"])
def test_experts_load_under_the_names_that_transformers_has_in_memory(variant, tmp_path):
    oracle = checkpoints.random_model(*checkpoints.VARIANTS[variant])
    checkpoints.save(tmp_path, oracle, save_original_format=False)
    assert (
        all_logits(load(tmp_path, backend="reference"), TOKENS) - oracle_logits(oracle, TOKENS)
    ).abs().max() < 1e-4


def test_longrope_takes_its_short_factors_only_when_the_limit_is_within_the_original_context(tmp_path):
    oracle = checkpoints.variant(tmp_path, "phi3")
    # Transformers picks by the length of its input.
    short, long = oracle_logits(oracle, TOKENS[:64]), oracle_logits(oracle, TOKENS)[:64]
    models = [load(tmp_path, backend="reference", max_total_tokens=limit) for limit in (64, 65)]
    for model, expected in zip(models, [short, long], strict=True):
        assert (all_logits(model, TOKENS[:64]) - expected).abs().max() < 1e-4
    assert models[0].fingerprint != models[1].fingerprint


def test_mistral_with_layer_types_has_a_window_only_in_those_layers(tmp_path):
    checkpoints.variant(tmp_path, "ministral")
    change_config(tmp_path, model_type="mistral")
    expected = oracle_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), TOKENS)
    assert (all_logits(load(tmp_path, backend="reference"), TOKENS) - expected).abs().max() < 1e-4


def test_the_rotary_table_is_as_long_as_the_servers_limit(tmp_path, monkeypatch):
    checkpoints.variant(tmp_path, "llama")
    change_config(tmp_path, max_position_embeddings=1_024_000)
    lengths, table = [], RotaryEmbedding.table
    monkeypatch.setattr(
        RotaryEmbedding, "table", lambda self, length: lengths.append(length) or table(self, length)
    )
    assert load(tmp_path, max_total_tokens=4096).scheduler_config.max_sequence_tokens == 4096
    assert lengths == [4096]


def test_of_tied_weights_the_head_may_be_the_one_that_is_stored(tmp_path):
    oracle = checkpoints.variant(tmp_path, "llama3")
    save_model(oracle, tmp_path / "model.safetensors")
    assert "model.embed_tokens.weight" not in load_file(tmp_path / "model.safetensors")
    assert (
        all_logits(load(tmp_path, backend="reference"), TOKENS) - oracle_logits(oracle, TOKENS)
    ).abs().max() < 1e-4


def test_float8_weights_are_refused_whatever_the_config_says(tmp_path):
    checkpoints.variant(tmp_path, "llama")
    tensors, name = load_file(tmp_path / "model.safetensors"), "model.layers.1.mlp.up_proj.weight"
    save_file(tensors | {name: tensors[name].to(torch.float8_e4m3fn)}, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=f"{name} is stored as float8_e4m3fn"):
        load(tmp_path)


@pytest.mark.parametrize(
    "backend", [b for b in CPU_BACKENDS if b in (CPU_BACKENDS[0], "cpu-avx512_emulated")]
)
@pytest.mark.parametrize("name", [checkpoints.SMOL, checkpoints.GPT2])
@pytest.mark.slow
def test_real_models_match(name, backend):
    oracle = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = transformers.AutoTokenizer.from_pretrained(name).encode("The three primary colours are red,")
    (output,), _ = generate(
        load(name, backend=backend, threads=2), [job(prompt, 24, temperature=0, top_logprobs=5)]
    )
    tokens = [token for token, _, _ in output]
    expected = oracle_logits(oracle, prompt + tokens)[len(prompt) - 1 :].log_softmax(-1)
    for (token, logprob, top), row in zip(output, expected, strict=False):
        assert row.max() - row[token] < LOGPROB_TOLERANCE[name]
        assert (
            max(abs(value - row[other]) for other, value in [(token, logprob), *top])
            < LOGPROB_TOLERANCE[name]
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_sharded_checkpoints_load_in_any_float_type(dtype, tmp_path):
    model = checkpoints.random_model(*checkpoints.VARIANTS["llama"])
    expected = oracle_logits(model, TOKENS)
    checkpoints.save(tmp_path, model.to(dtype), max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert (all_logits(load(tmp_path, backend="reference"), TOKENS) - expected).abs().max() < 1e-4


@pytest.mark.parametrize("scale", [None, 1, 2])
def test_a_tied_head_may_be_stored_or_not(scale, tmp_path):
    checkpoints.variant(tmp_path, "llama3")
    untouched = load(tmp_path).weights.weight_bytes
    if scale:
        tensors = load_file(tmp_path / "model.safetensors")
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * scale
        save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    expected = oracle_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), TOKENS)
    assert (all_logits(load(tmp_path, backend="reference"), TOKENS) - expected).abs().max() < 1e-4
    assert (load(tmp_path).weights.weight_bytes == untouched) == (scale != 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "t5"}, "architecture t5"),
        ({"quantization_config": {}}, "`quantization_config.quant_method` .* is missing"),
        ({"num_hidden_layers": 4}, "no tensor layers.3"),
        ({"intermediate_size": 100}, "config.json contradicts"),
        ({"intermediate_size": 10**10}, r"needs \d+.\d GB for its weights, and .* Try"),
    ],
)
def test_a_model_that_cannot_run_is_refused_with_the_reason(change, message, tmp_path):
    checkpoints.variant(tmp_path, "llama")
    change_config(tmp_path, **change)
    with pytest.raises(StartupError, match=message):
        load(tmp_path)
