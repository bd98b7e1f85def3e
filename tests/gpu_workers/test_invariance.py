"""Batch invariance, to the bit, on every CPU path that this machine can run."""

import random
from dataclasses import replace

import pytest
import torch

from tests.support import checkpoints, quantized_models
from tests.support.engines import (
    CPU_BACKENDS,
    CPU_PATHS,
    EVERY_CPU_PATH,
    generate,
    job,
    load,
    run_jobs,
    run_to_end,
)
from tokenline.errors import GenerationFailed
from tokenline.protocol.request import Grammar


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
    models += [(variant, "int4") for variant in ("gpt2", "qwen3_5_moe")]
    for row, backend in enumerate(CPU_BACKENDS):
        for column, (variant, quantize) in enumerate(models):
            is_quick = row == column % len(CPU_BACKENDS)
            yield pytest.param(backend, variant, quantize, marks=() if is_quick else pytest.mark.slow)
    for path in EVERY_CPU_PATH:
        if path not in CPU_PATHS:
            yield pytest.param(f"cpu-{path}", "qwen3_5_moe", "int8", marks=pytest.mark.slow)


def test_the_kernels_are_built():
    assert {"portable", "avx512f_emulated", "avx512_emulated"} <= set(EVERY_CPU_PATH), "run `make install`"


@pytest.mark.parametrize(("backend", "variant", "quantize"), list(cases_for_every_pair()))
def test_nothing_around_a_request_changes_its_bits(backend, variant, quantize, tmp_path):
    checkpoints.variant(tmp_path, variant)
    assert_keeps_its_bits(tmp_path, backend=backend, quantize=quantize)


@pytest.mark.parametrize("name", quantized_models.parameters())
def test_nothing_changes_the_bits_of_a_quantized_file(name, tmp_path):
    assert_keeps_its_bits(quantized_models.write(tmp_path, name))


def assert_keeps_its_bits(source, **settings):
    model = load(source, **settings)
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

    recovering = model.make_engine()
    recovering.add("r", jobs[-1], unfinished={0: [token for token, _, _ in alone[-1][:7]]})
    rest = [(token.token_id, token.logprob, token.top_logprobs) for token in run_to_end(recovering)["r", 0]]
    assert rest == alone[-1][7:]

    guided = replace(job(range(9, 40), 12, seed=2), grammar=Grammar("start: /[a-z]{40}/", eos=2))
    assert (
        generate(model, [guided, *jobs[:3]], max_num_batched_tokens=7)[0][0]
        == generate(model, [guided])[0][0]
    )

    for threads in (2, 3):
        assert generate(load(source, threads=threads, **settings), jobs)[0] == alone


@pytest.mark.slow
def test_a_real_model_gives_the_same_bits_alone_and_in_a_crowd():
    model = load(checkpoints.SMOL, threads=2)
    jobs = mixed_jobs(49152, [5, 30, 45, 130], tokens=12)
    alone = [generate(model, [one])[0][0] for one in jobs]
    assert generate(model, jobs, max_num_batched_tokens=37, num_blocks=12)[0] == alone


@pytest.mark.parametrize(("backend", "quantize"), [("cpu-avx512_emulated", None), ("auto", "int8")])
@pytest.mark.parametrize("variant", ["gemma4-moe", "gpt_oss", "glm4_moe", "qwen3_5_moe", "lfm2"])
def test_nan_stays_out_of_others_experts_windows_and_states(backend, quantize, variant, tmp_path):
    family, sizes = checkpoints.VARIANTS[variant]
    oracle = checkpoints.random_model(family, sizes | {"tie_word_embeddings": False})
    oracle.model.embed_tokens.weight.data[300] = torch.nan
    model = load(checkpoints.save(tmp_path, oracle), backend=backend, quantize=quantize)
    healthy = [job([*range(100, 116), 7], 3, temperature=0), job([5], 3, temperature=0)]
    alone = generate(model, healthy)[0]

    engine = model.make_engine()
    engine.add("broken", job([*range(100, 116), 9, 300, 9], 4))
    engine.add("beside it", healthy[1])
    result = engine.step()
    assert list(result.failures) == ["broken"] and result.tokens[0].logprob == alone[1][0][1]
    assert run_jobs(engine, healthy) == alone


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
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
