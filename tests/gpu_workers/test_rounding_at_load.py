import math
from pydoc_data.topics import topics

import pytest
import torch
import transformers

from gpu_workers.weights.quantization import INT4, round_trip, to_int4
from tests.support import checkpoints
from tests.support.engines import CPU_BACKENDS, all_logits, generate, job, load
from tokenline.errors import StartupError


@pytest.mark.parametrize("variant", ["llama", "llama3", "gptj"])
def test_the_kernels_match_transformers_on_the_rounded_weights(variant, tmp_path):
    model, tokens = checkpoints.variant(tmp_path, variant).bfloat16(), list(range(5, 90))
    checkpoints.save(tmp_path, model)
    with torch.no_grad():
        for weight in model.float().parameters():
            if weight.dim() == 2:
                weight.copy_(round_trip(weight, torch.int8))
        expected = model(torch.tensor([tokens])).logits[0]
    for backend in CPU_BACKENDS:
        assert (
            all_logits(load(tmp_path, backend=backend, quantize="int8"), tokens) - expected
        ).abs().max() < 0.05


@pytest.mark.parametrize("variant", ["llama", "llama3", "gptj"])
def test_int4_rounds_the_layers_and_keeps_8_bits_for_the_vocabulary(variant, tmp_path):
    model, tokens = checkpoints.variant(tmp_path, variant).bfloat16(), list(range(5, 90))
    checkpoints.save(tmp_path, model)
    with torch.no_grad():
        for weight in model.float().parameters():
            if weight.dim() == 2:
                weight.copy_(
                    round_trip(weight, torch.int8 if len(weight) == model.config.vocab_size else INT4)
                )
        expected = model(torch.tensor([tokens])).logits[0]
    assert (all_logits(load(tmp_path, quantize="int4"), tokens) - expected).norm() < 0.03 * expected.norm()


def test_int4_is_within_half_a_step_of_each_weight():
    weight = torch.randn(700, 75, generator=torch.Generator().manual_seed(0))
    weight[0], weight[1], weight[2] = 0, weight[1].abs() + 5, weight[2] * 1e-20
    rounded = to_int4(weight)
    # A step is rounded to bf16, which may leave the ends of a group a little further out.
    assert ((rounded.dequantize() - weight).abs() <= 0.57 * rounded.scales[0].expand(75)).all()
    assert rounded.codes[3:].amax(1).eq(15).all() and rounded.codes[3:].amin(1).eq(0).all()


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_the_largest_sums_do_not_overflow(backend, tmp_path):
    model = checkpoints.random_model("llama", checkpoints.ONE_LAYER | {"hidden_size": 4096})
    with torch.no_grad():
        for weight in model.parameters():
            weight.fill_(1)
    checkpoints.save(tmp_path, model.bfloat16())
    logits = all_logits(load(tmp_path, backend=backend, quantize="int8"), [1])
    assert logits.min() == logits.max() == pytest.approx(4096, rel=1e-3)


@pytest.mark.parametrize("name", [checkpoints.SMOL, checkpoints.GPT2])
@pytest.mark.slow
def test_perplexity_is_within_two_percent_at_half_the_size(name):
    tokens = transformers.AutoTokenizer.from_pretrained(name).encode(" ".join(topics["types"].split()[:500]))
    full, rounded = (load(name, threads=2, quantize=kind) for kind in (None, "int8"))

    def perplexity(model):
        (scored,), _ = generate(model, [job(tokens, 0, echo=True)])
        return math.exp(-sum(logprob for _, logprob, _ in scored[1:]) / (len(scored) - 1))

    assert perplexity(rounded) == pytest.approx(perplexity(full), rel=0.02)
    assert rounded.weights.weight_bytes < 0.51 * full.weights.weight_bytes
    assert rounded.fingerprint != full.fingerprint


def test_a_back_end_without_int8_refuses_it(tiny_model):
    with pytest.raises(StartupError, match="--quantize"):
        load(tiny_model, backend="reference", quantize="int8")
