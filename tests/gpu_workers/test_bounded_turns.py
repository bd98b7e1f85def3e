"""No call of the worker takes time or memory in proportion to a request's sequences times its size."""

import math
import random
import tracemalloc
from array import array

import pytest

from gpu_workers.engine.engine import Engine
from gpu_workers.engine.ngram_proposer import MAX_LOOKUP_TOKENS, propose
from gpu_workers.engine.word_index import WordIndex
from gpu_workers.sampling.beam_search import BeamSearch
from gpu_workers.sampling.interface import SamplerOutput
from tests.support.engine_runs import Run, lines_run, null_model
from tokenline.protocol.messages import Abort
from tokenline.protocol.request import Job, SamplingParams


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_adding_a_job_makes_only_its_first_sequence():
    engine = Run(null_model).engine
    job = Job(((7,) * 2**18,) * 8, (9,) * 8, SamplingParams(n=128))
    unfinished = dict.fromkeys(range(1024), array("i", [1] * 8))
    assert peak_bytes(lambda: engine.add("big", job, unfinished)) < 500_000
    assert engine.scheduler.num_waiting == 1024


def test_samples_start_and_end_at_a_cost_that_ignores_their_prompt():
    def costs(length):
        run = Run(null_model, max_num_batched_tokens=4096)
        run.submit("big", [length], 99, n=128)
        run.step(length // 4096)
        start = lines_run(run.step)
        assert run.engine.scheduler.num_running == 128
        return start, lines_run(lambda: run.worker.receive(Abort("big")))

    (short_start, short_abort), (long_start, long_abort) = costs(4097), costs(10 * 4096 + 1)
    assert long_start < 1.1 * short_start
    # The prompt's blocks are freed once.
    assert long_abort - short_abort < 10 * (9 * 4096 // 16)


def test_samples_do_not_copy_their_prompt():
    run = Run(null_model, max_num_batched_tokens=4096)
    run.submit("big", [2**16 + 1], 99, n=128)
    run.step(16)
    assert peak_bytes(run.step) < 128 * 2**16


def test_beams_fork_at_a_cost_that_ignores_their_prompt():
    def lines(length):
        run = Run(null_model, max_num_batched_tokens=4096)
        run.submit("beams", [length], 99, beam_width=16)
        run.steps_until_first_token("beams")
        return lines_run(lambda: run.step(5))

    assert lines(40_000) < 1.1 * lines(4000)


def test_a_long_prompt_that_waits_for_room_is_not_scanned_at_every_step():
    def lines(length):
        run = Run(null_model, num_blocks=length // 16 + 20, max_num_batched_tokens=4096)
        stem = run.prompt(length)
        run.submit("first", [stem], 99)
        run.steps_until_first_token("first")
        run.submit("second", [stem + (8,) * 310], 1)
        run.step()
        assert run.engine.scheduler.num_waiting == 1
        return lines_run(lambda: run.step(5))

    assert lines(40_000) < 1.3 * lines(4000)


def test_a_step_looks_up_a_bounded_number_of_cached_tokens():
    run = Run(null_model, max_num_batched_tokens=4096)
    prompt = run.prompt(2**15 + 1)
    run.submit("warm", [prompt], 1)
    run.finish()
    run.submit("list", [prompt] * 64, 1)
    assert run.step()["list"] == 8


@pytest.mark.parametrize(
    ("length", "options", "rows"),
    [
        (5, {"logit_bias": tuple((token, 1.0) for token in range(4096))}, 8),
        (5, {"banned_sequences": tuple((token,) for token in range(2, 2050))}, 16),
        (5, {"banned_sequences": tuple((1, token) for token in range(2, 2050))}, 16),
        (8001, {"repetition_penalty": 1.1}, 32),
        (16_001, {}, 65),
    ],
    ids=["biases", "bad tokens", "bad words that all match", "penalties", "context"],
)
def test_costly_rows_slow_only_their_own_request(length, options, rows):
    run = Run(null_model)
    run.submit("costly", [length], 999, n=128, **options)
    run.step(length // 512 + 3)
    assert run.step() == {"costly": 128}
    run.submit("bystander", [5], 999)
    assert run.step(4) == {"costly": 4 * rows, "bystander": 4}
    lengths = [len(run.tokens["costly", choice]) for choice in range(128)]
    assert max(lengths) - min(lengths) <= 1


def test_costly_beams_take_several_steps_and_keep_their_blocks():
    def play(with_bystander):
        run = Run()
        run.submit("beams", [40], 9, beam_width=8, logit_bias=((1, 0.0),) * 16_000)
        if with_bystander:
            run.submit("bystander", [1], 50)
        run.finish()
        return run

    alone, shared = play(False), play(True)
    assert shared.tokens["beams", 0] == alone.tokens["beams", 0]
    assert shared.num_rows == alone.num_rows + 50


@pytest.mark.parametrize("field", ["banned_sequences", "stop_sequences"])
def test_a_row_does_not_look_at_every_word(field):
    def lines(num_words):
        run = Run(null_model)
        words = tuple((token, *[1] * 254, 2) for token in range(2, 2 + num_words))
        run.submit("words", [(1,) * 300], 99, n=16, **{field: words})
        run.step(2)
        return lines_run(run.step)

    assert lines(1024) < 1.05 * lines(1)


def test_the_word_index_finds_what_a_scan_finds():
    rng = random.Random(0)
    for _ in range(300):
        # These ids also match each other at offsets that are no whole token.
        ids = [0, 1, 256][: rng.randint(1, 3)]
        words = [tuple(rng.choices(ids, k=rng.randint(1, 6))) for _ in range(rng.randint(0, 30))]
        index = WordIndex(words)
        for _ in range(10):
            tokens = rng.choices(ids, k=rng.randint(0, 8))
            ends = [
                word[-1] for word in words if len(word) == 1 or tuple(tokens[1 - len(word) :]) == word[:-1]
            ]
            assert sorted(index.completions(array("i", tokens))) == sorted(ends)


def test_a_bad_word_may_begin_in_the_prompt_but_a_stop_sequence_may_not():
    run = Run(null_model)
    words = {"banned_sequences": ((5, 1, 9), (8,), (4, 1, 7)), "stop_sequences": ((5, 1), (1, 1, 1))}
    run.submit("words", [(4, 5)], 9, min_tokens=2, stop_token_ids=(3,), logit_bias=((2, 1.0),), **words)
    run.step(2)
    assert dict(run.last_sampler_inputs[0].logit_bias) == {2: 1.0, 3: -math.inf, 8: -math.inf, 9: -math.inf}
    run.finish()
    assert run.tokens["words", 0] == [1, 1, 1]


def test_drafts_are_looked_up_in_a_bounded_window():
    def memory(length):
        run = Run(
            null_model, max_num_batched_tokens=4096, num_speculative_tokens=4, max_speculative_batch_tokens=8
        )
        run.submit("long", [length], 99)
        run.steps_until_first_token("long")
        run.step(8)
        assert run.stats.draft_tokens
        return peak_bytes(run.step)

    assert memory(8 * MAX_LOOKUP_TOKENS) < 1.5 * memory(MAX_LOOKUP_TOKENS)


def test_matches_inside_tokens_are_given_up_on():
    def lines(length):
        tokens = array("i", [256] * length + [1] * 3)
        return lines_run(lambda: propose(tokens, 4, 0))

    assert lines(10_000) == lines(1000)


def test_a_beam_search_step_costs_the_same_however_long_the_beams_disagree():
    def memory(num_steps):
        search = BeamSearch(SamplingParams(beam_width=4, n=4), 10**6, 0)
        search.advance([[(token, -1.0) for token in range(4)]])
        each_goes_on = [[(1, 0.0), (2, -9.0)]] * 4
        for _ in range(num_steps):
            assert not list(search.advance(each_goes_on)[1])
        return peak_bytes(lambda: search.advance(each_goes_on))

    assert memory(5000) < 2 * memory(50)


def disagreeing_beams(batch, sampler_inputs):
    """No beam ever takes another's place, so no token is final before the end."""
    is_first = batch.first_positions[0] == 0
    candidates = [(token, -1.0 if is_first or token == 1 else -99.0) for token in range(1, 17)]
    return [SamplerOutput(0, 0.0, candidates) for _ in sampler_inputs]


@pytest.mark.parametrize(("num_prompts", "sizes"), [(1, [2048, 2048, 704]), (2, [4800, 4800])])
def test_replies_that_become_final_at_once_are_sent_over_several_steps(num_prompts, sizes):
    engine = Engine(Run().config, disagreeing_beams, None)
    engine.add("beams", Job(((1,),) * num_prompts, (300,) * num_prompts, SamplingParams(beam_width=16, n=16)))
    outputs = []
    while engine.attempts:
        outputs.append(engine.step())
    assert [output.ended for output in outputs[-2:]] == [set(), {"beams"}]
    sent = [sum(len(step.tokens) for step in output.beam_steps) for output in outputs]
    assert [number for number in sent if number] == sizes
    first_search = [step for output in outputs for step in output.beam_steps if step.seq_group == 0]
    assert [step.position for step in first_search] == list(range(len(first_search)))
    assert [token.choice for step in first_search for token in step.tokens] == list(range(16)) * 300
