import math
import random
from array import array
from collections import Counter

import pytest
import torch
import transformers

from gpu_workers.backends.cpu.backend import available_paths, kernels
from gpu_workers.backends.reference_sampler import pick as reference_pick
from gpu_workers.batch import NO_TOKEN, Draw, uniform

PLAIN = Draw(0, 1.0, 0, 1.0, 0.0, 0.5, 0, (), 1.0, 0.0, 0.0, None, 0)


@pytest.fixture(params=["reference", *available_paths()])
def pick(request):
    if request.param == "reference":
        return reference_pick
    native = kernels(request.param)
    pool = native.ThreadPool(1)

    def native_pick(logits, draw):
        padded = torch.full((1, len(logits) + 80), math.nan)
        padded[0, : len(logits)] = logits
        return native.sample(pool, native.Matrix(padded, len(logits), True), [draw])[0]

    return native_pick


def test_picks_agree_with_transformers_processors(pick):
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(200):
        logits = torch.randn(rng.choice([3, 17, 1003])) * rng.choice([1, 5])
        history = rng.choices(range(len(logits)), k=12)
        draw = PLAIN._replace(
            temperature=rng.choice([0.3, 1.0, 2.0]),
            top_k=rng.choice([0, 1, 7, 5000]),
            top_p=rng.choice([1.0, 0.2, 0.95]),
            min_p=rng.choice([0.0, 0.1]),
            repetition_penalty=rng.choice([0.7, 1.5]),
            history=array("i", history),
            uniform=rng.random(),
            typical_p=rng.choice([1.0, 1.0, 0.3, 0.9]),
            top_logprobs=3,
        )
        scores = logits[None].clone()
        for processor in [
            transformers.RepetitionPenaltyLogitsProcessor(draw.repetition_penalty),
            transformers.TemperatureLogitsWarper(draw.temperature),
            transformers.TopKLogitsWarper(draw.top_k or len(logits)),
            transformers.TopPLogitsWarper(draw.top_p),
            transformers.MinPLogitsWarper(draw.min_p),
            *([transformers.TypicalLogitsWarper(draw.typical_p)] if draw.typical_p < 1 else []),
        ]:
            scores = processor(torch.tensor([history]), scores)
        token, logprob, top = pick(logits, draw)
        assert token == torch.searchsorted(scores[0].double().softmax(0).cumsum(0), draw.uniform)
        assert logprob == pytest.approx(float(logits.log_softmax(0)[token]), abs=1e-5)
        assert [other for other, _ in top] == logits.topk(3).indices.tolist()


def test_ties_go_to_the_lower_id(pick):
    logits = torch.zeros(100)
    logits[[90, 40, 70]] = 1
    assert pick(logits, PLAIN._replace(temperature=0))[0] == 40
    assert pick(logits, PLAIN._replace(top_k=2, uniform=0.999))[0] == 70
    assert pick(torch.zeros(100), PLAIN._replace(top_p=0.105, uniform=0.999))[0] == 10
    assert [token for token, _ in pick(logits, PLAIN._replace(top_logprobs=5))[2]] == [40, 70, 90, 0, 1]


def test_frequency_and_presence_count_only_the_output(pick):
    logits = torch.tensor([1.0, 1.5, 1.9, 0.0])
    seen = PLAIN._replace(temperature=0, history=array("i", [0, 0, 1, 2, 2]), prompt_length=2)
    assert pick(logits, seen._replace(presence_penalty=0.8))[0] == 2
    assert pick(logits, seen._replace(presence_penalty=1.0))[0] == 0
    assert pick(logits, seen._replace(frequency_penalty=0.45))[0] == 1


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_non_finite_logits_pick_nothing(pick, bad):
    logits = torch.zeros(37)
    logits[36] = bad
    assert pick(logits, PLAIN)[0] == NO_TOKEN


@pytest.mark.parametrize(
    "extreme", [{"temperature": 1e-40}, {"top_p": 0.0}, {"min_p": 1.0}, {"temperature": 1000.0, "top_k": 1}]
)
def test_legal_extremes_are_greedy(pick, extreme):
    logits = torch.linspace(-50, 50, 301).roll(77)
    for chance in (0.0, 1 - 2**-53):
        assert pick(logits, PLAIN._replace(uniform=chance, **extreme))[0] == 76


def test_a_banned_token_is_never_picked(pick):
    draw = PLAIN._replace(biases=((0, 100.0), (0, -math.inf), (2, -math.inf)), history=array("i", [0]))
    assert {pick(torch.zeros(3), draw._replace(uniform=chance))[0] for chance in (0.0, 0.999999)} == {1}
    assert pick(torch.zeros(1), PLAIN._replace(biases=((0, -math.inf),)))[0] == NO_TOKEN


@pytest.mark.parametrize("varied", range(3))
def test_randomness_is_even_along_each_of_its_inputs(varied):
    counts = Counter(int(10 * uniform(*[n if i == varied else 0 for i in range(3)])) for n in range(5000))
    assert sum((count - 500) ** 2 / 500 for count in counts.values()) < 28


def test_a_bitmask_allows_exactly_its_tokens(pick):
    allowed = {0, 15, 16, 31, 32, 77}
    mask = sum(1 << token for token in allowed).to_bytes(12, "little")
    draws = [PLAIN._replace(allowed=mask, uniform=chance / 60) for chance in range(60)]
    assert {pick(torch.zeros(78), draw)[0] for draw in draws} == allowed
    assert [token for token, _ in pick(torch.zeros(78), draws[0]._replace(candidates=9))[2]] == sorted(
        allowed
    )
    assert pick(torch.zeros(78), PLAIN._replace(allowed=bytes(12), candidates=2))[2] == []
