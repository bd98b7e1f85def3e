"""Whole models in Triton's interpreter, against the reference and Transformers."""

import random

import pytest
import torch

from gpu_workers.backends.cuda import self_check
from gpu_workers.backends.interface import CPU
from gpu_workers.models.registry import describe
from tests.cuda.marks import some_of
from tests.support import checkpoints, quantized_models
from tests.support.adapters import hashed_adapter, loaded
from tests.support.engines import all_logits, load

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
TOKENS = random.Random(0).choices(range(311), k=70)


def relative_error(actual, expected):
    """Of the median row, since rounding sends a few tokens whose best experts nearly tie to another."""
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1)).median()


@pytest.mark.parametrize("variant", some_of(checkpoints.VARIANTS, "glm4_moe"))
def test_each_operation_matches_the_reference_and_keeps_its_bits_in_every_tiling(variant):
    architecture = describe(checkpoints.small_config(*checkpoints.VARIANTS[variant]).to_dict())
    is_quantized = variant in ("llama", "glm4_moe", "gpt_oss")
    result = self_check.run(CPU, torch.bfloat16, architecture, is_quantized)
    assert result == self_check.SelfCheckResult(set(), batch_invariant=True)


@pytest.mark.parametrize(
    "variant",
    some_of(
        checkpoints.VARIANTS, "gpt2", "olmo3", "ministral3", "gemma4-moe", "gpt_oss", "qwen3_5_moe", "lfm2"
    ),
)
def test_each_family_matches_transformers(variant, tmp_path, unchecked):
    oracle = checkpoints.variant(tmp_path, variant)
    with torch.no_grad():
        expected = oracle(torch.tensor([TOKENS])).logits[0]
    ours = load(tmp_path, device="cuda", dtype="float16")
    assert ours.weights.backend == "cuda-interpreted"
    errors = (all_logits(ours, TOKENS, chunk=66) - expected).abs().amax(1)
    has_experts = any("experts" in name for name in oracle.state_dict())
    # Rounding sends a few tokens, whose best experts nearly tie, to another.
    assert (2 * errors.median() if has_experts else errors.max()) < 0.03


@pytest.mark.parametrize("name", some_of(quantized_models.NAMES, "gguf-mix", "gptq-act-order"))
def test_quantized_files_match_the_reference(name, tmp_path, unchecked):
    source = quantized_models.write(tmp_path, name)
    ours, reference = load(source, device="cuda", dtype="float16"), load(source, backend="reference")
    assert ours.weights.backend == "cuda-interpreted"
    assert relative_error(all_logits(ours, TOKENS[:24]), all_logits(reference, TOKENS[:24])) < 0.01


@pytest.mark.parametrize(("quantize", "most_bytes", "most_error"), [("int8", 0.75, 0.03), ("int4", 0.5, 0.4)])
def test_weights_are_rounded_at_load(quantize, most_bytes, most_error, tmp_path, unchecked):
    checkpoints.save(
        tmp_path, checkpoints.random_model("mixtral", checkpoints.ONE_LAYER | {"hidden_size": 128})
    )
    plain, rounded = load(tmp_path, device="cuda"), load(tmp_path, device="cuda", quantize=quantize)
    assert rounded.weights.weight_bytes < most_bytes * plain.weights.weight_bytes
    assert rounded.fingerprint == load(tmp_path, quantize=quantize).fingerprint != plain.fingerprint
    assert 0 < relative_error(all_logits(rounded, TOKENS[:24]), all_logits(plain, TOKENS[:24])) < most_error


@pytest.mark.parametrize(
    "name", some_of(["gptj", "llama3", "qwen3_5_moe", "gemma4", "gguf-mix", "gptq-act-order"], "gguf-mix")
)
def test_adapters_match_the_reference(name, tmp_path, unchecked):
    if name in checkpoints.VARIANTS:
        source = checkpoints.save(tmp_path, checkpoints.random_model(*checkpoints.VARIANTS[name]))
    else:
        source = quantized_models.write(tmp_path, name)
    logits = []
    for settings in {"device": "cuda", "dtype": "float16"}, {"backend": "reference"}:
        runner = load(source, **settings)
        handle = loaded(runner, hashed_adapter(runner, tmp_path / "lora", rank=21))
        logits.append(all_logits(runner, TOKENS[:20], adapter_handle=handle))
    assert relative_error(*logits) < 0.05 * relative_error(all_logits(runner, TOKENS[:20]), logits[1])
