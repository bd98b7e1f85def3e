"""Every test of the other samplers, on this one."""

import random
from array import array

import pytest
import torch

from gpu_workers.backends.cuda.sampler import Sampler
from gpu_workers.backends.interface import CPU
from tests.gpu_workers.test_sampler import *  # noqa: F403
from tests.gpu_workers.test_sampler import PLAIN, reference_pick

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture
def pick():
    return lambda logits, draw: Sampler(1, CPU).sample(logits[None], [draw])[0]


def test_unlike_draws_share_a_step_over_a_long_vocabulary(pick):
    torch.manual_seed(0)
    rng, logits = random.Random(0), 3 * torch.randn(16, 9001)
    styles = [
        {},
        {"temperature": 0, "top_logprobs": 4},
        {"top_k": 50, "top_p": 0.9},
        {"typical_p": 0.5},
        {"candidates": 5, "temperature": 0, "biases": ((9000, 30.0),)},
        {"allowed": rng.randbytes(1128)},
        {"history": array("i", range(0, 9000, 2)), "frequency_penalty": 2.0, "prompt_length": 9},
        {"forced": 8200, "temperature": 0},
    ]
    draws = [PLAIN._replace(row=row, uniform=rng.random(), **styles[row % 8]) for row in range(16)]
    for draw, together in zip(draws, Sampler(16, CPU).sample(logits, draws), strict=True):
        token, logprob, top = reference_pick(logits[draw.row], draw)
        assert together == pick(logits[draw.row], draw._replace(row=0))
        assert together[:2] == (token, pytest.approx(logprob, abs=1e-4))
        assert dict(together[2]) == pytest.approx(dict(top), abs=1e-4)
