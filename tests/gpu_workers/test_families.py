"""Transformers in float32 is the oracle."""

import json
import random

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import checkpoints
from tests.support.engines import CPU_BACKENDS, all_logits, generate, job, load
from tokenline.errors import StartupError

TOKENS = random.Random(0).choices(range(311), k=150)
# The limits that docs/models.md states.
LOGPROB_TOLERANCE = {checkpoints.SMOL: 0.1, checkpoints.GPT2: 0.2}


def oracle_logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0]


@pytest.mark.parametrize("variant", checkpoints.VARIANTS)
def test_each_family_matches_on_every_back_end(variant, tmp_path):
    expected = oracle_logits(checkpoints.variant(tmp_path, variant), TOKENS)
    for backend in ["reference", *CPU_BACKENDS]:
        error = (all_logits(load(tmp_path, backend=backend), TOKENS) - expected).abs().max()
        assert error < (1e-4 if backend == "reference" else 0.06), backend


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
        ({"quantization_config": {}}, "Quantized"),
        ({"num_hidden_layers": 4}, "no tensor layers.3"),
        ({"intermediate_size": 100}, "config.json contradicts"),
        ({"intermediate_size": 10**10}, r"needs \d+.\d GB for its weights, and .* Try"),
    ],
)
def test_a_model_that_cannot_run_is_refused_with_the_reason(change, message, tmp_path):
    checkpoints.variant(tmp_path, "llama")
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(StartupError, match=message):
        load(tmp_path)
