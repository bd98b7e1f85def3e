"""A grammar's slow work happens off the step loop, and holds up only its own request."""

import gc
import threading
import time
import weakref
from copy import copy

import pytest

from tests.support.engine_runs import Run, null_model
from tests.support.waiting import wait_until
from tokenline.protocol.messages import Abort
from tokenline.protocol.request import Grammar


class FakeMatcher:
    """Its mask is the tokens that it has consumed. Its work passes on a fake CPU clock."""

    def __init__(self, grammars, text):
        self._grammars = grammars
        self._text = text
        self._consumed = ()

    def compute_bitmask(self):
        self._grammars.spend("mask", 0.06 if self._text == "slow masks" else 0)
        return bytes(self._consumed)

    def consume_tokens(self, tokens):
        self._grammars.spend("consume", 1e-5 * len(tokens))
        self._consumed += tuple(tokens)

    def get_error(self):
        return "too complex" if self._text == "fails" and len(self._consumed) >= 2 else ""

    def deep_copy(self):
        self._grammars.matchers.add(clone := copy(self))
        return clone


class FakeGrammars:
    def __init__(self):
        self.may_compile = threading.Event()
        self.threads_may_work = threading.Event()
        self.threads_may_work.set()
        self.matchers = weakref.WeakSet()
        self.seconds_on_loop = 0
        self._clock = threading.local()

    def thread_time(self):
        return getattr(self._clock, "now", 0)

    def spend(self, kind, seconds):
        self._clock.now = self.thread_time() + seconds
        if threading.current_thread() is threading.main_thread():
            self.seconds_on_loop += seconds
        else:
            assert self.threads_may_work.wait(60), kind

    def compile(self, text, eos):
        assert threading.current_thread() is not threading.main_thread()
        if text == "slow to compile":
            assert self.may_compile.wait(60)
        if text == "raises":
            raise RuntimeError("a bug")
        return FakeMatcher(self, text)


@pytest.fixture
def grammars(monkeypatch):
    fake = FakeGrammars()
    monkeypatch.setattr(time, "thread_time", fake.thread_time)
    yield fake
    fake.may_compile.set()
    fake.threads_may_work.set()


def test_streams_go_on_while_a_grammar_compiles(grammars):
    run = Run(null_model, grammars.compile)
    run.submit("heavy", [40], 3, grammar=Grammar("slow to compile", 0), n=2)
    run.submit("bystander", [5], 9)
    run.submit("light", [5], 3, grammar=Grammar("light", 0))
    assert run.step(9)["bystander"] == 9
    while "light" in run.worker.detokenizers:
        run.step()
    assert not run.step() and not run.worker.is_blocked
    grammars.may_compile.set()
    run.finish()
    assert run.tokens["heavy", 1] == [1, 1, 1]


def test_a_step_with_only_a_grammar_to_wait_for_waits_for_it(grammars, monkeypatch):
    timeouts = []
    monkeypatch.setattr("concurrent.futures.wait", lambda tasks, timeout, until: timeouts.append(timeout))
    run = Run(null_model, grammars.compile)
    run.submit("heavy", [1], 3, grammar=Grammar("slow to compile", 0))
    run.step(3)
    assert len(timeouts) == 3 and 0 < max(timeouts) < 0.01


def test_slow_masks_are_not_computed_on_the_loop(grammars):
    run = Run(null_model, grammars.compile)
    run.submit("slow", [5], 3, grammar=Grammar("slow masks", 0), n=128)
    run.steps_until_first_token("slow")
    grammars.threads_may_work.clear()
    run.submit("bystander", [5], 20)
    assert run.step(20)["bystander"] == 20
    grammars.threads_may_work.set()
    run.finish()
    assert grammars.seconds_on_loop == 0 and run.tokens["slow", 127] == [1, 1, 1]


def test_quick_masks_give_every_sequence_a_token_in_every_step(grammars):
    run = Run(null_model, grammars.compile)
    run.submit("quick", [5], 10**5, grammar=Grammar("light", 0), n=4)
    wait_until(lambda: run.step()["quick"] == 4 and grammars.seconds_on_loop)
    grammars.threads_may_work.clear()
    assert run.step(20)["quick"] == 80


def test_a_long_replay_takes_little_of_each_step(grammars):
    run = Run(null_model, grammars.compile, max_num_batched_tokens=4096)
    logged = {choice: [choice] * 3000 for choice in range(16)}
    run.submit("resumed", [5], 3001, grammar=Grammar("light", 0), n=16, logged=logged)
    masks = set()
    while run.worker.has_work:
        grammars.seconds_on_loop = 0
        if run.step():
            masks |= {params.grammar_bitmask for params in run.last_sampler_inputs}
        assert grammars.seconds_on_loop < 0.051
    assert masks == {bytes(tokens) for tokens in logged.values()}


def test_each_beam_has_the_mask_of_its_own_tokens(grammars):
    def checking_model(batch, sampler_inputs):
        for params in sampler_inputs:
            assert params.grammar_bitmask == bytes(params.history[5:].tolist())
        return null_model(batch, sampler_inputs)

    run = Run(checking_model, grammars.compile, max_num_seqs=3)
    run.submit("beams", [5], 12, grammar=Grammar("slow masks", 0), beam_width=5, repetition_penalty=2)
    run.finish()
    assert len(run.tokens["beams", 0]) == 12


def test_a_grammar_that_fails_ends_its_request(grammars):
    run = Run(null_model, grammars.compile)
    run.submit("fails", [5], 9, grammar=Grammar("fails", 0))
    run.finish()
    assert run.tokens["fails", 0] == [1, 1] and "position 2: too complex" in str(run.failures["fails"])


def test_an_error_in_a_thread_is_not_lost(grammars):
    run = Run(null_model, grammars.compile)
    run.submit("raises", [5], 9, grammar=Grammar("raises", 0))
    with pytest.raises(RuntimeError, match="a bug"):
        run.finish()


def test_an_aborted_request_frees_its_matchers_without_a_collection(grammars):
    run = Run(null_model, grammars.compile)
    run.submit("aborted", [5], 99, grammar=Grammar("light", 0), n=4)
    run.steps_until_first_token("aborted")
    gc.disable()
    try:
        run.worker.receive(Abort("aborted"))
        wait_until(lambda: not grammars.matchers)
    finally:
        gc.enable()
