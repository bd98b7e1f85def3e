"""Steps that are planned while the one before runs. The toy model checks what each row reads."""

import random

import pytest

from gpu_workers.engine import grammar_runner
from gpu_workers.sampling.interface import NO_TOKEN, SamplerOutput
from tests.gpu_workers.test_fair_shares import play
from tests.gpu_workers.test_grammar_runner import grammars  # noqa: F401
from tests.gpu_workers.test_side_cache import STATES, WINDOWS, mostly_repeating, rows_for  # noqa: F401
from tests.support import toy_model
from tests.support.engine_runs import Run
from tests.support.toy_model import ToyRunner, expected_tokens
from tokenline.protocol.messages import Abort
from tokenline.protocol.request import Grammar

any_cache = pytest.mark.parametrize("side_cache", [{}, WINDOWS, STATES], ids=["blocks", "windows", "states"])


class LoggingRunner(ToyRunner):
    def __init__(self, sliding_window=0):
        super().__init__(sliding_window)
        self.calls, self.sampled = [], []

    def forward(self, batch):
        self.calls.append("forward")
        super().forward(batch)

    def launch_sampling(self, sampler_inputs):
        self.calls.append("sample")
        self.sampled += [(self._logits_context(params.row), params) for params in sampler_inputs]
        wait = super().launch_sampling(sampler_inputs)
        return lambda: self.calls.append("wait") or wait()


@pytest.mark.parametrize("seed", range(60))
def test_any_mix_of_requests_ends_with_the_solo_tokens(seed, request):
    rng = random.Random(seed)
    if seed % 2:
        request.getfixturevalue("mostly_repeating")
    side_caches = [
        {},
        {"sliding_window": rng.choice([1, 16, 17, 40]), "num_window_blocks": rng.choice([7, 9, 200])},
        {"num_state_slots": rng.choice([1, 3, 6, 200])},
    ]
    play(seed, overlap=True, **side_caches[seed % 3])


def test_the_device_has_its_next_step_before_the_host_waits():
    runner = LoggingRunner()
    run = Run(runner, overlap=True)
    job = run.submit("a", [20], 9, seed=1)
    run.finish()
    assert runner.calls == ["forward", "sample", *["forward", "wait", "sample"] * 8, "wait"]
    assert run.tokens["a", 0] == expected_tokens(job.prompts[0], 9, job.sampling)
    assert run.worker.steps == 9


@pytest.mark.parametrize(("penalty", "first_position"), [("repetition_penalty", 0), ("frequency_penalty", 5)])
def test_penalties_see_the_token_that_was_pending(penalty, first_position):
    runner = LoggingRunner()
    run = Run(runner, overlap=True)
    run.submit("a", [5], 9, **{penalty: 1.5})
    run.finish()
    assert len(runner.sampled) == 9
    assert all(
        list(params.history or ()) == list(context[first_position:]) for context, params in runner.sampled
    )


@any_cache
def test_blocks_that_end_with_a_pending_token_join_the_prefix_cache(side_cache):
    run = Run(overlap=True, **side_cache)
    prompt = run.prompt(500)
    rows_for(run, "first turn", prompt, 15, seed=1)
    # Up to 512, where a state has a snapshot too.
    assert rows_for(run, "next turn", [*prompt, *run.tokens["first turn", 0]]) == 3


def test_a_stream_that_repeats_itself_still_speculates(monkeypatch):
    monkeypatch.setattr(toy_model, "next_token", lambda context, chance: (context[-4], 0.0))
    run = Run(overlap=True, num_speculative_tokens=8, max_speculative_batch_tokens=16)
    run.submit("a", [[1, 2, 3, 4]], 60)
    run.finish()
    assert run.tokens["a", 0] == [1, 2, 3, 4] * 15 and run.worker.steps < 20


def test_a_few_draft_tokens_do_not_stop_a_large_batch_from_overlapping(monkeypatch):
    def next_token(context, chance):
        """Only one stream repeats itself, and never for longer than the shortest match."""
        return (len(context) % 4 if context[0] == 0 and len(context) % 4 else 100 + len(context)), 0.0

    monkeypatch.setattr(toy_model, "next_token", next_token)
    runner = LoggingRunner()
    run = Run(
        runner, overlap=True, num_speculative_tokens=8, max_speculative_batch_tokens=64, max_num_seqs=64
    )
    for index in range(16):
        run.submit(str(index), [[index]], 30)
    run.finish()
    assert runner.calls == ["forward", "sample", *["forward", "wait", "sample"] * 29, "wait"]


def test_rows_of_a_request_that_failed_or_was_aborted_are_passed_over(monkeypatch):
    sample = toy_model.sample

    def failing(context, params):
        is_broken = context[0] == 13 and len(context) == 15
        return SamplerOutput(NO_TOKEN, 0.0, []) if is_broken else sample(context, params)

    monkeypatch.setattr(toy_model, "sample", failing)
    monkeypatch.setattr(toy_model, "next_token", lambda context, chance: (len(context) % 7, 0.0))
    run = Run(overlap=True)
    run.submit("broken", [[13] * 12], 9)
    run.submit("aborted", [5], 9)
    healthy = run.submit("healthy", [5], 9)
    run.step(3)
    run.worker.receive(Abort("aborted", None))
    run.finish()
    assert list(run.failures) == ["broken"] and [len(run.tokens[name, 0]) for name in run.failures] == [3]
    assert len(run.tokens["aborted", 0]) == 2
    assert run.tokens["healthy", 0] == expected_tokens(healthy.prompts[0], 9, healthy.sampling)
    # The block that the failed token would have filled is not among them.
    assert rows_for(run, "later", [*[13] * 12, *run.tokens["broken", 0], 0, 0]) == 17


def test_a_quick_grammar_gets_a_row_in_every_step_and_a_slow_one_holds_nobody_up(grammars):  # noqa: F811
    run = Run(compile_grammar=grammars.compile, overlap=True)
    run.submit("quick", [5], 10**5, grammar=Grammar("quick", 0))
    run.submit("slow", [5], 10**5, grammar=Grammar("slow masks", 0))
    run.steps_until_first_token("slow", limit=10**5)
    run.steps_until_first_token("quick", limit=10**5)
    grammars.threads_may_work.clear()
    rows_before = run.num_rows
    assert run.step(20)["quick"] == 20 and run.num_rows - rows_before <= 22
    assert grammars.seconds_on_loop < 0.06


@any_cache
def test_a_row_whose_mask_comes_late_is_computed_again(side_cache, grammars, monkeypatch):  # noqa: F811
    monkeypatch.setattr(
        grammar_runner.GrammarRunner, "quick_grammars", lambda _, counts, seconds: set(counts)
    )
    runner = LoggingRunner(side_cache.get("sliding_window", 0))
    run = Run(runner, grammars.compile, overlap=True, **side_cache)
    take_back, taken_back = run.engine.scheduler.take_back_last_row, []

    def take_back_and_release(sequence):
        taken_back.append(sequence)
        take_back(sequence)
        grammars.threads_may_work.set()

    def hold_threads(batch, forward=runner.forward):
        if min(batch.input_ids) < 0:
            grammars.threads_may_work.clear()
        forward(batch)

    monkeypatch.setattr(run.engine.scheduler, "take_back_last_row", take_back_and_release)
    monkeypatch.setattr(runner, "forward", hold_threads)
    job = run.submit("slow", [10], 12, grammar=Grammar("slow masks", 0), seed=1)
    run.finish()
    assert len(taken_back) == 11 and run.tokens["slow", 0] == expected_tokens(
        job.prompts[0], 12, job.sampling
    )
    # The fake grammar's mask is the tokens that it has seen.
    assert all(params.grammar_bitmask == bytes(context[10:]) for context, params in runner.sampled)
