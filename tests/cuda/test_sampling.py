"""Every test of the other samplers, on this one."""

import random
from array import array
from dataclasses import replace

import pytest
import torch

from gpu_workers.backends.cuda.sampler import CudaSampler
from gpu_workers.backends.interface import CPU
from tests.gpu_workers.test_sampler import *  # noqa: F403
from tests.gpu_workers.test_sampler import PLAIN, reference

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@pytest.fixture
def sample():
    return lambda logits, params: CudaSampler(1, len(logits), CPU).launch(logits[None], [params])()[0]


def test_unlike_inputs_share_a_step_over_a_long_vocabulary(sample):
    torch.manual_seed(0)
    rng, logits = random.Random(0), 3 * torch.randn(20, 9001)
    styles = [
        {},
        {"temperature": 0, "num_top_logprobs": 4},
        {"top_k": 50, "top_p": 0.9},
        {"top_p": 0.999, "temperature": 3.0},
        {"top_k": 3000, "min_p": 0.001},
        {"typical_p": 0.5},
        {"num_beam_candidates": 5, "temperature": 0, "logit_bias": ((9000, 30.0),)},
        {"grammar_bitmask": rng.randbytes(1128)},
        {"history": array("i", range(0, 9000, 2)), "frequency_penalty": 2.0, "num_prompt_tokens": 9},
        {"forced_token": 8200, "temperature": 0},
    ]
    inputs = [
        replace(PLAIN, row=row, uniform=rng.random(), **styles[row % 10]) for row in reversed(range(20))
    ]
    for params, together in zip(inputs, CudaSampler(20, 9001, CPU).launch(logits, inputs)(), strict=True):
        expected = reference.sample(logits[params.row], params)
        assert together == sample(logits[params.row], replace(params, row=0))
        assert together.token_id == expected.token_id
        assert together.logprob == pytest.approx(expected.logprob, abs=1e-4)
        assert dict(together.top_logprobs) == pytest.approx(dict(expected.top_logprobs), abs=1e-4)


def test_a_nucleus_of_equal_tokens_may_span_tiles(sample):
    params = replace(PLAIN, top_p=0.5, uniform=1 - 2**-53, num_top_logprobs=2)
    output = sample(torch.zeros(9000), params)
    assert output.token_id == 4499 and list(dict(output.top_logprobs)) == [0, 1]
