import random
import sys
from itertools import count

import pytest

from gpu_workers.engine.engine import Engine
from gpu_workers.engine.scheduler import SchedulerConfig
from gpu_workers.worker import Worker
from tests.support.engines import job, run_to_end
from tests.support.toy_model import ToyRunner, expected_tokens
from tokenline.errors import ContextLengthExceeded
from tokenline.protocol.messages import Assignment
from tokenline.protocol.request import Job, SamplingParams


def toy_engine(num_blocks=64, max_num_batched_tokens=64, max_num_seqs=8):
    runner = ToyRunner()
    return Engine(
        SchedulerConfig(num_blocks, 1000, max_num_batched_tokens, max_num_seqs), runner, None
    ), runner


@pytest.mark.parametrize("seed", range(150))
def test_any_schedule_gives_each_request_its_solo_tokens(seed):
    rng = random.Random(seed)
    budget = rng.randint(1, 70)
    engine, runner = toy_engine(rng.randint(7, 24), budget, rng.randint(1, min(8, budget)))
    stems = [[rng.randrange(50) for _ in range(60)] for _ in range(2)]
    jobs, outputs, removed = {}, {}, set()
    while len(jobs) < 12 or engine.attempts:
        if len(jobs) < 12 and rng.random() < 0.3:
            prompt = rng.choice(stems)[: rng.randint(1, 60)] + [rng.randrange(50)] * rng.randint(0, 9)
            attempt = str(len(jobs))
            jobs[attempt] = job(prompt, rng.randint(1, 40), seed=rng.randrange(3), n=rng.randint(1, 2))
            engine.add(attempt, jobs[attempt], priority=rng.randrange(3))
        if engine.attempts and rng.random() < 0.02:
            removed.add(attempt := rng.choice(list(engine.attempts)))
            engine.abort(attempt)
        before, busy = runner.rows, bool(engine.attempts)
        for token in engine.step().tokens:
            outputs.setdefault((token.attempt, token.seq_group), []).append(token.token_id)
        assert busy <= runner.rows - before <= budget
    assert engine.scheduler.block_pool.num_used_blocks == 0
    for attempt, one in jobs.items():
        for choice in range(one.choices):
            expected = expected_tokens(one.prompts[0], one.max_tokens[0], one.sampling, choice)
            got = outputs.get((attempt, choice), [])
            assert got == (expected[: len(got)] if attempt in removed else expected)


def test_requests_that_arrive_together_compute_their_prefix_once():
    engine, runner = toy_engine(max_num_batched_tokens=200)
    for index in range(4):
        engine.add(str(index), job([7] * 64 + [index], 1))
    run_to_end(engine)
    assert runner.rows == 64 + 4


def test_a_long_prefill_does_not_stop_decoding():
    engine, _ = toy_engine(max_num_batched_tokens=16)
    engine.add("short", job([1], 50))
    engine.step()
    engine.add("long", job([2] * 300, 1))
    assert all([token.attempt for token in engine.step().tokens] == ["short"] for _ in range(19))


def test_prompts_take_only_a_little_of_a_step_that_streams_wait_for():
    runner = ToyRunner()
    engine = Engine(SchedulerConfig(64, 1000, 200, 8, max_prefill_tokens=10), runner, None)
    engine.add("first", job([1] * 150, 50))
    engine.step()
    engine.add("second", job([2] * 300, 1))
    engine.step()
    assert runner.rows == 150 + 1 + 10


def test_a_step_does_the_same_work_however_long_the_queue():
    def lines_run(waiting):
        worker, lines = Worker(toy_engine()[0]), count()
        for index in range(8 + waiting):
            worker.receive(Assignment(str(index), "", job([1], 9, temperature=0), 0, {0: b""}, 2, "", ""))

        def trace(*_):
            next(lines)
            return trace

        sys.settrace(trace)
        try:
            for _ in range(12):
                worker.step()
        finally:
            sys.settrace(None)
        return next(lines)

    assert lines_run(3000) < 1.05 * lines_run(30)


def test_urgent_work_takes_the_place_of_background_work():
    engine, _ = toy_engine(max_num_seqs=2)
    for attempt in "ab":
        engine.add(attempt, job([1], 100), priority=10)
    engine.step()
    engine.add("urgent", job([2], 1), priority=0)
    assert {token.attempt for token in engine.step().tokens} == {"a", "urgent"}


def test_a_prompt_in_a_list_samples_as_it_would_alone_but_repeats_differ():
    engine, _ = toy_engine()
    engine.add("list", Job(((1,), (2,), (1,)), (20, 20, 20), SamplingParams(seed=5)))
    tokens = [[token.token_id for token in choice] for choice in run_to_end(engine).values()]
    assert tokens[1] == expected_tokens([2], 20, SamplingParams(seed=5))
    assert tokens[0] != tokens[2]


def test_a_job_that_can_never_fit_is_refused_whole():
    engine, _ = toy_engine(num_blocks=2)
    with pytest.raises(ContextLengthExceeded, match=r"33 .* 32"):
        engine.add("big", Job(((1,), (1, 2)), (31, 31), SamplingParams()))
    assert not engine.attempts and engine.scheduler.num_waiting == 0


@pytest.mark.parametrize("seed", range(60))
def test_beams_and_scoring_are_the_same_in_any_amount_of_room(seed):
    rng = random.Random(seed)
    modes = [{"beam_width": rng.randint(2, 6), "n": 2, "stop_token_ids": (0,)}, {"echo": True}, {}]
    jobs = [
        job(rng.choices(range(9), k=rng.randint(1, 40)), rng.randint(1, 40), **mode) for mode in modes * 2
    ]

    def run(engine):
        for index, one in enumerate(jobs):
            engine.add(str(index), one, priority=index % 2)
        return run_to_end(engine)

    budget = rng.randint(1, 30)
    cramped = toy_engine(rng.randint(5, 12), budget, rng.randint(1, min(8, budget)))[0]
    assert run(cramped) == run(toy_engine(500, 500, 99)[0])


def test_beams_share_their_blocks_and_compute_one_row_each():
    engine, runner = toy_engine()
    engine.add("beams", job([1] * 165, 9, beam_width=4))
    while engine.attempts:
        engine.step()
        assert engine.scheduler.block_pool.num_used_blocks <= 10 + 4
    assert runner.rows == 165 + 4 * 8


def test_choices_share_one_prefill():
    engine, runner = toy_engine(max_num_batched_tokens=500)
    engine.add("many", job([1] * 161, 1, n=8))
    run_to_end(engine)
    assert runner.rows == 160 + 8


def test_scoring_a_long_prompt_asks_for_few_logits_at_a_time():
    engine, _ = toy_engine(max_num_batched_tokens=900)
    engine.add("score", job([1] * 900, 0, echo=True))
    assert len(engine.step().tokens) <= engine.scheduler.config.max_num_logits < 200
    last = run_to_end(engine)["score", 0][-1]
    assert (last.position, last.finish_reason) == (899, "length")


@pytest.mark.parametrize("num_prompts", [1, 6])
def test_a_step_takes_fewer_prompt_tokens_the_deeper_they_are(num_prompts):
    def attended_tokens(batch, sampler_inputs):
        attended.append(sum(chunk.num_rows * chunk.first_position for chunk in batch.chunks()))
        return runner(batch, sampler_inputs)

    runner, attended = ToyRunner(), []
    engine = Engine(SchedulerConfig(400, 1000, 64, 8, plain_prefill_depth=100), attended_tokens, None)
    jobs = [job([index] * 900, 1, temperature=0) for index in range(num_prompts)]
    for index, one in enumerate(jobs):
        engine.add(str(index), one, priority=-index)
        for _ in range(20):
            engine.step()
    run_to_end(engine)
    assert max(attended) < 1.3 * 64 * 100 and runner.rows == 900 * num_prompts
