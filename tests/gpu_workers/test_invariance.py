"""Batch invariance, to the bit, on every CPU path that this machine can run."""

import random

import pytest

from tests.support import checkpoints
from tests.support.engines import CPU_BACKENDS, generate, job, load, run_jobs
from tokenline.errors import GenerationFailed


def mixed_jobs(vocabulary, lengths, tokens):
    rng = random.Random(1)
    stem = [rng.randrange(vocabulary) for _ in range(40)]
    styles = [
        {"temperature": 0},
        {"top_p": 0.9, "frequency_penalty": 0.5},
        {"top_k": 20, "repetition_penalty": 1.2},
    ]
    return [
        job(
            (stem + rng.choices(range(vocabulary), k=length))[:length],
            tokens,
            seed=index,
            top_logprobs=3,
            **styles[index % 3],
        )
        for index, length in enumerate(lengths)
    ]


def cases_for_every_pair():
    """Every back end with every model. The quick ones have each back end once, and each model."""
    models = [(variant, None) for variant in checkpoints.VARIANTS]
    models += [(variant, "int8") for variant in ("llama", "gemma4-moe", "gpt_oss", "qwen3_5_moe", "lfm2")]
    for row, backend in enumerate(CPU_BACKENDS):
        for column, (variant, quantize) in enumerate(models):
            is_quick = row == column % len(CPU_BACKENDS)
            yield pytest.param(backend, variant, quantize, marks=() if is_quick else pytest.mark.slow)


def test_the_kernels_are_built():
    assert {"cpu-portable", "cpu-avx512_emulated"} <= set(CPU_BACKENDS), "run `make install`"


@pytest.mark.parametrize(("backend", "variant", "quantize"), list(cases_for_every_pair()))
def test_nothing_around_a_request_changes_its_bits(backend, variant, quantize, tmp_path):
    checkpoints.variant(tmp_path, variant)
    model = load(tmp_path, backend=backend, quantize=quantize)
    jobs = mixed_jobs(311, [1, 5, 16, 17, 33, 47, 64, 150], tokens=20)
    alone = [generate(model, [one])[0][0] for one in jobs]

    for size in (2, 3, 5, len(jobs)):
        assert generate(model, jobs, max_num_seqs=size)[0] == alone
    for chunk in (1, 3, 16, 29):
        assert generate(model, jobs[::-1], max_num_batched_tokens=chunk)[0] == alone[::-1]

    # The first two grow from one block to three each.
    growing = [job([first] * 15, 30, seed=first) for first in (3, 4)]
    squeezed, stats = generate(model, [*growing, *jobs[:6]], num_blocks=5)
    assert squeezed == generate(model, growing)[0] + alone[:6] and stats.preemptions > 0

    engine = model.make_engine()
    run_jobs(engine, jobs)
    cold = engine.scheduler.stats.cached_tokens
    assert run_jobs(engine, jobs) == alone and engine.scheduler.stats.cached_tokens > 2 * cold

    # With only two tokens to pick from there are drafts, of which the sampler accepts some.
    others = [
        job([5, 5, 5, 6] * 9, 40, seed=1, temperature=4, logit_bias=((5, 100), (6, 96))),
        job(range(9, 40), 20, beam_width=3),
    ]
    plain = [generate(model, [one], num_speculative_tokens=0)[0][0] for one in others]
    together, stats = generate(model, [*others, jobs[0]])
    assert together == [*plain, alone[0]] and stats.draft_tokens > stats.accepted_draft_tokens > 0
    assert generate(model, others, num_blocks=6, num_speculative_tokens=0)[0] == plain

    for threads in (2, 3):
        assert generate(load(tmp_path, backend=backend, threads=threads, quantize=quantize), jobs)[0] == alone


@pytest.mark.slow
def test_a_real_model_gives_the_same_bits_alone_and_in_a_crowd():
    model = load(checkpoints.SMOL, threads=2)
    jobs = mixed_jobs(49152, [5, 30, 45, 130], tokens=12)
    alone = [generate(model, [one])[0][0] for one in jobs]
    assert generate(model, jobs, max_num_batched_tokens=37, num_blocks=12)[0] == alone


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_nan_stays_in_its_own_request(backend, quantize, tiny_model):
    model = load(tiny_model, backend=backend, quantize=quantize)
    stem = list(range(100, 116))
    healthy = [job([*stem, 7], 4, temperature=0), job([5], 4, temperature=0)]
    alone = generate(model, healthy)[0]

    engine = model.make_engine()
    engine.add("broken", job([*stem, 9, checkpoints.BROKEN_TOKEN, 9], 4))
    result = engine.step()
    assert not result.tokens and isinstance(result.failures["broken"], GenerationFailed)
    # These share its first block, and are given the block with its NaN in it.
    assert run_jobs(engine, healthy) == alone


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_sequences_that_read_a_long_prefix_together_keep_their_bits(backend, tmp_path):
    checkpoints.variant(tmp_path, "llama")
    model, rng = load(tmp_path, backend=backend), random.Random(2)
    stem = rng.choices(range(311), k=200)
    jobs = [
        job(stem[:shared] + rng.choices(range(311), k=own), 20, seed=own)
        for shared, own in [(200, 1), (200, 40), (150, 3), (200, 2), (40, 90), (200, 17), (200, 5), (0, 50)]
    ]
    assert generate(model, jobs)[0] == [generate(model, [one])[0][0] for one in jobs]
