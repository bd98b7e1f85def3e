import math
import random
from array import array
from collections import Counter
from dataclasses import astuple, replace

import pytest
import torch
import transformers

from gpu_workers.backends.cpu.paths import load_kernels
from gpu_workers.sampling import sampler as reference
from gpu_workers.sampling.interface import NO_TOKEN, SamplerInput, SamplerOutput
from gpu_workers.sampling.rng import uniform
from tests.support.engines import CPU_PATHS

PLAIN = SamplerInput(row=0, temperature=1.0, uniform=0.5)


@pytest.fixture(params=["reference", *CPU_PATHS])
def sample(request):
    if request.param == "reference":
        return reference.sample
    native = load_kernels(request.param)
    pool = native.ThreadPool(1)

    def native_sample(logits, params):
        padded = torch.full((1, len(logits) + 80), math.nan)
        padded[0, : len(logits)] = logits
        return native.sample(pool, native.Matrix(padded, len(logits), True, 1), [params], SamplerOutput).pop()

    return native_sample


def test_samples_agree_with_transformers_processors(sample):
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(200):
        logits = torch.randn(rng.choice([3, 17, 1003])) * rng.choice([1, 5])
        history = rng.choices(range(len(logits)), k=12)
        params = replace(
            PLAIN,
            temperature=rng.choice([0.3, 1.0, 2.0]),
            top_k=rng.choice([0, 1, 7, 5000]),
            top_p=rng.choice([1.0, 0.2, 0.95]),
            min_p=rng.choice([0.0, 0.1]),
            repetition_penalty=rng.choice([0.7, 1.5]),
            history=array("i", history),
            uniform=rng.random(),
            typical_p=rng.choice([1.0, 1.0, 0.3, 0.9]),
            num_top_logprobs=3,
        )
        scores = logits[None].clone()
        for processor in [
            transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty),
            transformers.TemperatureLogitsWarper(params.temperature),
            transformers.TopKLogitsWarper(params.top_k or len(logits)),
            transformers.TopPLogitsWarper(params.top_p),
            transformers.MinPLogitsWarper(params.min_p),
            *([transformers.TypicalLogitsWarper(params.typical_p)] if params.typical_p < 1 else []),
        ]:
            scores = processor(torch.tensor([history]), scores)
        token, logprob, top, _ = astuple(sample(logits, params))
        assert token == torch.searchsorted(scores[0].double().softmax(0).cumsum(0), params.uniform)
        assert logprob == pytest.approx(float(logits.log_softmax(0)[token]), abs=1e-5)
        assert [other for other, _ in top] == logits.topk(3).indices.tolist()


def test_a_forced_token_has_its_rank_among_all_tokens(sample):
    torch.manual_seed(0)
    # Rounded, for ties.
    logits = (4 * torch.randn(1003)).round()
    by_rank = logits.argsort(descending=True, stable=True).tolist()
    for rank in (1, 2, 500, 501, 1003):
        assert sample(logits, SamplerInput(row=0, forced_token=by_rank[rank - 1])).rank == rank


def test_ties_go_to_the_lower_id(sample):
    logits = torch.zeros(100)
    logits[[90, 40, 70]] = 1
    assert sample(logits, replace(PLAIN, temperature=0)).token_id == 40
    assert sample(logits, replace(PLAIN, top_k=2, uniform=0.999)).token_id == 70
    assert sample(torch.zeros(100), replace(PLAIN, top_p=0.105, uniform=0.999)).token_id == 10
    assert [token for token, _ in sample(logits, replace(PLAIN, num_top_logprobs=5)).top_logprobs] == [
        40,
        70,
        90,
        0,
        1,
    ]


def test_frequency_and_presence_count_only_the_output(sample):
    logits = torch.tensor([1.0, 1.5, 1.9, 0.0])
    seen = replace(PLAIN, temperature=0, history=array("i", [0, 0, 1, 2, 2]), num_prompt_tokens=2)
    assert sample(logits, replace(seen, presence_penalty=0.8)).token_id == 2
    assert sample(logits, replace(seen, presence_penalty=1.0)).token_id == 0
    assert sample(logits, replace(seen, frequency_penalty=0.45)).token_id == 1


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_non_finite_logits_give_no_token(sample, bad):
    logits = torch.zeros(37)
    logits[36] = bad
    assert sample(logits, PLAIN).token_id == NO_TOKEN


@pytest.mark.parametrize(
    "extreme", [{"temperature": 1e-40}, {"top_p": 0.0}, {"min_p": 1.0}, {"temperature": 1000.0, "top_k": 1}]
)
def test_legal_extremes_are_greedy(sample, extreme):
    logits = torch.linspace(-50, 50, 301).roll(77)
    for chance in (0.0, 1 - 2**-53):
        assert sample(logits, replace(PLAIN, uniform=chance, **extreme)).token_id == 76


def test_a_banned_token_is_never_sampled(sample):
    params = replace(PLAIN, logit_bias=((0, 100.0), (0, -math.inf), (2, -math.inf)), history=array("i", [0]))
    assert {
        sample(torch.zeros(3), replace(params, uniform=chance)).token_id for chance in (0.0, 0.999999)
    } == {1}
    assert sample(torch.zeros(1), replace(PLAIN, logit_bias=((0, -math.inf),))).token_id == NO_TOKEN


@pytest.mark.parametrize("varied", range(3))
def test_randomness_is_even_along_each_of_its_inputs(varied):
    counts = Counter(int(10 * uniform(*[n if i == varied else 0 for i in range(3)])) for n in range(5000))
    assert sum((count - 500) ** 2 / 500 for count in counts.values()) < 28


def test_a_bitmask_allows_exactly_its_tokens(sample):
    allowed = {0, 15, 16, 31, 32, 77}
    mask = sum(1 << token for token in allowed).to_bytes(12, "little")
    inputs = [replace(PLAIN, grammar_bitmask=mask, uniform=chance / 60) for chance in range(60)]
    assert {sample(torch.zeros(78), params).token_id for params in inputs} == allowed
    assert [
        token for token, _ in sample(torch.zeros(78), replace(inputs[0], num_beam_candidates=9)).top_logprobs
    ] == sorted(allowed)
    assert (
        sample(torch.zeros(78), replace(PLAIN, grammar_bitmask=bytes(12), num_beam_candidates=2)).top_logprobs
        == []
    )
