"""What a worker does with throttles, and what its heartbeats say."""

from types import SimpleNamespace

import pytest

from gpu_workers import worker_loop
from tests.support.engine_runs import Run, null_model
from tokenline.protocol.messages import Abort, Throttle, Welcome
from tokenline.protocol.models import Launch
from tokenline.runtime.settings import Settings


@pytest.mark.parametrize("ending", [Throttle("slow", False), Welcome(2)])
@pytest.mark.parametrize("length", [5, 2000], ids=["decoding", "in prefill"])
def test_a_throttled_attempt_keeps_its_blocks_and_gets_no_rows(ending, length):
    run = Run(null_model)
    run.submit("slow", [length], 9, n=2)
    run.step()
    pool, rows = run.engine.scheduler.block_pool, run.num_rows
    blocks = pool.num_used_blocks
    run.worker.receive(Throttle("slow", True))
    run.step(3)
    assert (run.num_rows, pool.num_used_blocks, run.worker.steps) == (rows, blocks, 1)
    assert run.worker.has_work and run.worker.is_blocked
    run.worker.receive(ending)
    assert not run.worker.is_blocked
    run.finish()
    assert run.tokens["slow", 1] == [1] * 9 and run.stats.preemptions == 0


def test_others_use_a_throttled_attempts_slots():
    run = Run(null_model, max_num_seqs=4)
    run.submit("slow", [5], 99, n=4)
    run.step()
    run.worker.receive(Throttle("slow", True))
    run.worker.receive(Throttle("unknown", True))
    run.submit("other", [5], 99, n=4, priority=5)
    assert run.step() == {"other": 4}


def test_progress_lists_the_attempts_that_a_finished_step_has_worked_on():
    def model(batch, sampler_inputs):
        during_step.append(dict(run.worker.progress))
        return null_model(batch, sampler_inputs)

    during_step, run = [], Run(model, max_num_batched_tokens=64)
    run.submit("beams", [5, 5], 2, beam_width=4)
    run.submit("list", [100, 100, 100], 1, n=2, priority=1)
    run.submit("waits", [100], 1, priority=2)
    run.step()
    assert during_step == [{}] and run.worker.progress == {"beams": 8, "list": 6}
    assert run.engine.scheduler.num_waiting == 5 + 1
    run.worker.receive(Abort("list", 5))
    assert run.worker.progress["list"] == 5
    run.step()
    assert "beams" not in run.worker.progress and run.worker.progress["list"] == 3
    run.finish()


class LoopEnded(Exception):
    pass


def test_the_loop_waits_on_its_socket_while_everything_is_throttled(monkeypatch):
    run, waits, idle_turns, heartbeats = Run(null_model), [], [], []
    incoming = [[], [Throttle("slow", True)], [], [Welcome(1)], []]

    class Link:
        def __init__(self, stage, progress, **callbacks):
            self._progress = progress

        def receive(self, wait):
            if not incoming:
                raise LoopEnded
            waits.append(wait)
            heartbeats.append(dict(self._progress()))
            return incoming.pop(0)

        def send(self, message, to):
            pass

    monkeypatch.setattr(worker_loop, "BrokerLink", Link)
    run.submit("slow", [5], 99, n=3)
    with pytest.raises(LoopEnded):
        worker_loop.run_worker_loop(
            SimpleNamespace(launch=Launch(""), settings=Settings()),
            run.worker,
            None,
            lambda: idle_turns.append(len(waits)),
        )
    assert waits == [False, False, True, True, False]
    # The other ranks of a group must hear from rank 0 in every turn.
    assert idle_turns == [2, 3]
    assert heartbeats[:2] == [{}, {"slow": 3}]
