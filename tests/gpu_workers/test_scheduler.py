import random

import pytest

from gpu_workers.engine import Engine
from gpu_workers.scheduler import SchedulerLimits
from tests.support.engines import drain, job
from tests.support.toy_model import ToyRunner, expected_tokens
from tokenline.errors import ContextLengthExceeded
from tokenline.request import Job, Sampling


def toy_engine(blocks=64, step_tokens=64, sequences=8):
    runner = ToyRunner()
    return Engine(SchedulerLimits(blocks, 1000, step_tokens, sequences), runner), runner


@pytest.mark.parametrize("seed", range(150))
def test_any_schedule_gives_each_request_its_solo_tokens(seed):
    rng = random.Random(seed)
    budget = rng.randint(1, 70)
    engine, runner = toy_engine(rng.randint(7, 24), budget, rng.randint(1, min(8, budget)))
    stems = [[rng.randrange(50) for _ in range(60)] for _ in range(2)]
    jobs, outputs, removed = {}, {}, set()
    while len(jobs) < 12 or engine.owners:
        if len(jobs) < 12 and rng.random() < 0.3:
            prompt = rng.choice(stems)[: rng.randint(1, 60)] + [rng.randrange(50)] * rng.randint(0, 9)
            owner = str(len(jobs))
            jobs[owner] = job(prompt, rng.randint(1, 40), seed=rng.randrange(3), n=rng.randint(1, 2))
            engine.add(owner, jobs[owner], priority=rng.randrange(3))
        if engine.owners and rng.random() < 0.02:
            removed.add(owner := rng.choice(list(engine.owners)))
            engine.remove(owner)
        before, busy = runner.rows, bool(engine.owners)
        for token in engine.step().tokens:
            outputs.setdefault((token.owner, token.choice), []).append(token.token_id)
        assert busy <= runner.rows - before <= budget
    assert engine.scheduler.pool.used == 0
    for owner, one in jobs.items():
        for choice in range(one.choices):
            expected = expected_tokens(one.prompts[0], one.max_tokens[0], one.sampling, choice)
            got = outputs.get((owner, choice), [])
            assert got == (expected[: len(got)] if owner in removed else expected)


def test_requests_that_arrive_together_compute_their_prefix_once():
    engine, runner = toy_engine(step_tokens=200)
    for index in range(4):
        engine.add(str(index), job([7] * 64 + [index], 1))
    drain(engine)
    assert runner.rows == 64 + 4


def test_a_long_prefill_does_not_stop_decoding():
    engine, _ = toy_engine(step_tokens=16)
    engine.add("short", job([1], 50))
    engine.step()
    engine.add("long", job([2] * 300, 1))
    assert all([token.owner for token in engine.step().tokens] == ["short"] for _ in range(19))


def test_urgent_work_takes_the_place_of_background_work():
    engine, _ = toy_engine(sequences=2)
    for owner in "ab":
        engine.add(owner, job([1], 100), priority=10)
    engine.step()
    engine.add("urgent", job([2], 1), priority=0)
    assert {token.owner for token in engine.step().tokens} == {"a", "urgent"}


def test_a_prompt_in_a_list_draws_as_it_would_alone_but_repeats_differ():
    engine, _ = toy_engine()
    engine.add("list", Job(((1,), (2,), (1,)), (20, 20, 20), Sampling(seed=5)))
    tokens = [[token.token_id for token in choice] for choice in drain(engine).values()]
    assert tokens[1] == expected_tokens([2], 20, Sampling(seed=5))
    assert tokens[0] != tokens[2]


def test_a_job_that_can_never_fit_is_refused_whole():
    engine, _ = toy_engine(blocks=2)
    with pytest.raises(ContextLengthExceeded, match=r"33 .* 32"):
        engine.add("big", Job(((1,), (1, 2)), (31, 31), Sampling()))
    assert not engine.owners and engine.scheduler.waiting == 0
