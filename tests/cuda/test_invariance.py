"""Through the engine, with its steps overlapped: nothing around a request changes its bits."""

from dataclasses import replace

import pytest
import torch

from gpu_workers.engine.engine import Engine
from tests.cuda.marks import some_of
from tests.gpu_workers.test_invariance import mixed_jobs
from tests.support import checkpoints
from tests.support.adapters import hashed_adapter
from tests.support.engines import generate, job, load, run_jobs
from tokenline.protocol.request import Grammar

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("unchecked"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


def load_small(folder, name, **settings):
    return load(
        checkpoints.save(folder, checkpoints.random_model(*checkpoints.SMALLEST[name])),
        device="cuda",
        **settings,
    )


@pytest.mark.parametrize("name", some_of(checkpoints.SMALLEST, "mistral"))
def test_nothing_around_a_request_changes_its_bits(name, tmp_path):
    model = load_small(tmp_path, name)
    jobs = [
        *mixed_jobs(311, [1, 17, 47], tokens=3),
        job([4, 5, 6] * 3, 4, temperature=0, logit_bias=((4, 50.0),)),
    ]
    # Each alone, and with each step planned once the last has ended.
    in_turn = replace(model.scheduler_config, num_speculative_tokens=0)
    alone = [run_jobs(Engine(in_turn, model.execute_model, None), [one])[0] for one in jobs]
    assert generate(model, jobs, num_speculative_tokens=0)[0] == alone
    assert generate(model, jobs[::-1], max_num_batched_tokens=29, num_blocks=5)[0] == alone[::-1]
    model.executor.graphs.clear()
    engine = model.make_engine()
    assert run_jobs(engine, jobs[2:]) == run_jobs(engine, jobs[2:]) == alone[2:]
    assert engine.scheduler.stats.cached_tokens >= 32


@pytest.mark.parametrize("name", some_of(checkpoints.SMALLEST, "qwen3_5_moe"))
def test_beams_and_drafts_copy_and_roll_back_what_the_reference_does(name, tmp_path):
    ours = load_small(tmp_path, name, dtype="float16")
    jobs = [job(range(20), 4, beam_width=3, temperature=0, repetition_penalty=1.3)]
    jobs += [job([5, 5, 5, 6] * 4, 8, seed=1, temperature=4, logit_bias=((5, 100), (6, 96)))]
    (replies, stats), (expected, _) = (
        generate(ours, jobs),
        generate(load(tmp_path, backend="reference"), jobs),
    )
    assert stats.draft_tokens > stats.accepted_draft_tokens
    for reply, wanted in zip(replies, expected, strict=True):
        assert [token[0] for token in reply] == [token[0] for token in wanted]
        assert [token[1] for token in reply] == pytest.approx([token[1] for token in wanted], abs=0.01)


def test_a_grammar_has_the_same_tokens_with_and_without_overlap(tmp_path):
    model = load_small(tmp_path, "mistral")
    guided = [replace(job(range(9, 20), 5, seed=2), grammar=Grammar("start: /[a-z]{40}/", eos=2))]
    in_turn = Engine(model.scheduler_config, model.execute_model, model.grammars.matcher)
    assert generate(model, guided)[0] == run_jobs(in_turn, guided)


def test_different_adapters_share_a_batch_with_the_bits_of_each_alone(tmp_path):
    model = load_small(tmp_path, "mistral")
    kinds = [("", 16), ("v_proj", 21)]
    adapters = [
        hashed_adapter(model, tmp_path / str(rank), only, rank=rank, seed=rank) for only, rank in kinds
    ]
    jobs = [
        job(range(30, 49), 2, adapter, seed=1, top_logprobs=2) for adapter in (adapters[0], None, adapters[1])
    ]
    alone = [generate(model, [one])[0][0] for one in jobs]
    assert len(set(map(repr, alone))) == 3 and generate(model, jobs)[0] == alone


@pytest.mark.parametrize("name", some_of(checkpoints.SMALLEST, "qwen3_5_moe"))
def test_nan_stays_in_its_own_request(name, tmp_path):
    broken = checkpoints.random_model(*checkpoints.SMALLEST[name])
    with torch.no_grad():
        broken.model.embed_tokens.weight[300] = torch.nan
    model = load(checkpoints.save(tmp_path, broken), device="cuda")
    stem = list(range(100, 116))
    healthy = [job([*stem, 7], 2, temperature=0), job([5], 2, temperature=0)]
    alone = generate(model, healthy)[0]

    engine = model.make_engine()
    engine.add("beside it", healthy[1])
    engine.add("broken", job([*stem, 300, 9], 4))
    engine.step()
    output = engine.step()
    assert list(output.failures) == ["broken"] and output.tokens[0].logprob == alone[1][0][1]
    assert run_jobs(engine, healthy) == alone
