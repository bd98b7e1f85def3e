"""The kernels in Triton's interpreter, against the reference and Transformers."""

import random

import pytest
import torch

from gpu_workers.backends.cuda import self_check
from gpu_workers.backends.interface import CPU
from gpu_workers.models.registry import describe
from tests.gpu_workers.test_invariance import mixed_jobs
from tests.support import checkpoints
from tests.support.engines import all_logits, generate, job, load, run_jobs

pytestmark = pytest.mark.slow
TOKENS = random.Random(0).choices(range(311), k=70)


@pytest.fixture
def unchecked(monkeypatch):
    """The start-up check has tests of its own, and is slow here."""
    monkeypatch.setattr(self_check, "run", lambda *_: self_check.SelfCheckResult())


@pytest.mark.parametrize(("variant", "dtype"), [("qwen3", torch.bfloat16), ("gptj", torch.float16)])
def test_each_kernel_matches_the_reference_in_every_tiling(variant, dtype):
    architecture = describe(checkpoints.random_model(*checkpoints.VARIANTS[variant]).config.to_dict())
    assert self_check.run(CPU, dtype, architecture) == self_check.SelfCheckResult(set(), batch_invariant=True)


@pytest.mark.parametrize("variant", ["llama", "qwen2", "qwen3", "gpt2", "gptj"])
def test_each_family_matches_transformers(variant, tmp_path, unchecked):
    family, sizes = checkpoints.VARIANTS[variant]
    # Each row and KV head costs the interpreter tens of milliseconds.
    fewer = {
        "num_hidden_layers": 1,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "max_window_layers": 0,
    }
    model = checkpoints.random_model(
        family, sizes | ({"n_layer": 1, "n_head": 2} if "n_layer" in sizes else fewer)
    )
    checkpoints.save(tmp_path, model)
    with torch.no_grad():
        expected = model(torch.tensor([TOKENS])).logits[0]
    ours = load(tmp_path, device="cuda", dtype="float16")
    assert ours.weights.backend == "cuda-interpreted" and ours.numerics == "cuda-interpreted-float16"
    assert (all_logits(ours, TOKENS, chunk=66) - expected).abs().max() < 0.02


def test_nothing_around_a_request_changes_its_bits(tmp_path, unchecked):
    checkpoints.save(
        tmp_path, checkpoints.random_model("mistral", checkpoints.ONE_LAYER | {"sliding_window": 21})
    )
    model = load(tmp_path, device="cuda")
    jobs = [*mixed_jobs(311, [1, 17, 67], tokens=2), job([4, 5, 6] * 3, 4, temperature=0)]
    alone = [generate(model, [one], num_speculative_tokens=0)[0][0] for one in jobs]
    assert generate(model, jobs)[0] == alone
    assert generate(model, jobs[::-1], max_num_batched_tokens=29, num_blocks=6)[0] == alone[::-1]
    model.executor.graphs.clear()
    assert generate(model, jobs)[0] == alone


def test_beams_are_those_of_the_reference(tmp_path, unchecked):
    checkpoints.save(tmp_path, checkpoints.random_model("llama", checkpoints.ONE_LAYER))
    searches = [job(range(20), 5, beam_width=3, temperature=0, repetition_penalty=1.3)]
    models = load(tmp_path, device="cuda", dtype="float16"), load(tmp_path, backend="reference")
    ours, expected = ([token for token, _, _ in generate(model, searches)[0][0]] for model in models)
    assert ours == expected


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_stays_in_its_own_request(tmp_path, unchecked):
    broken = checkpoints.random_model("llama", checkpoints.ONE_LAYER | {"num_hidden_layers": 2})
    with torch.no_grad():
        broken.model.embed_tokens.weight[300] = torch.nan
    model = load(checkpoints.save(tmp_path, broken), device="cuda")
    stem = list(range(100, 116))
    healthy = [job([*stem, 7], 2, temperature=0), job([5], 2, temperature=0)]
    alone = generate(model, healthy)[0]

    engine = model.make_engine()
    engine.add("other", job([1, 2, 3], 1))
    engine.add("broken", job([*stem, 300, 9], 4))
    assert list(engine.step().failures) == ["broken"]
    assert run_jobs(engine, healthy) == alone
