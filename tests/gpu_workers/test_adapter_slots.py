"""Which adapters are in memory, and who waits for whom."""

import random

from gpu_workers.engine.adapter_slots import PATIENCE_STEPS
from tests.support.adapters import ToyAdapterLoader
from tests.support.engine_runs import Run, null_model
from tokenline.errors import ModelChanged
from tokenline.protocol.messages import Abort, Throttle
from tokenline.protocol.models import Adapter


def adapter(name):
    return Adapter(f"/{name}", name)


def start(max_loras):
    loader = ToyAdapterLoader()
    return Run(null_model, adapter_loader=loader, max_loras=max_loras), loader


def test_the_idle_adapter_that_was_used_least_recently_goes_and_comes_back():
    run, loader = start(max_loras=2)
    for index, name in enumerate("abacab"):
        run.submit(str(index), [5], 2, adapter=adapter(name))
        run.finish()
    assert loader.loads == list("abcb")
    assert set(run.engine.loaded_adapters) == set(loader.ids.values()) == {"a", "b"}


def test_a_request_that_waits_for_its_adapter_holds_up_no_other():
    run, loader = start(max_loras=2)
    loader.held.add("slow")
    for name in ("slow", "a", "no slot"):
        run.submit(name, [5], 50, adapter=adapter(name))
    run.submit("plain", [5], 50)
    # The end of a throttle must not start it either.
    run.worker.receive(Throttle("slow", False))
    assert run.step(10) == {"plain": 10, "a": 9}
    loader.held.clear()
    run.finish()
    assert [len(tokens) for tokens in run.tokens.values()] == [50] * 4


def test_a_worker_keeps_turning_while_an_adapter_loads():
    run, loader = start(max_loras=1)
    loader.held.add("a")
    run.submit("a", [5], 1, adapter=adapter("a"))
    assert not run.step(3) and not run.worker.is_blocked


def test_a_steady_load_on_every_slot_cannot_keep_another_adapter_out():
    run, _ = start(max_loras=2)
    for step in range(2 * PATIENCE_STEPS):
        run.submit(f"busy {step}", [5], 20, adapter=adapter("ab"[step % 2]))
        if step == 10:
            run.submit("late", [5], 1, adapter=adapter("c"))
        run.step()
    assert PATIENCE_STEPS < run.first_token_step["late"] < PATIENCE_STEPS + 40
    run.finish()


def test_long_requests_take_turns_at_a_slot():
    run, loader = start(max_loras=1)
    for name in "ab":
        run.submit(name, [5], 3 * PATIENCE_STEPS, adapter=adapter(name))
    run.step(2)
    assert run.engine.waiting_for_adapters == ["b"]
    run.finish()
    assert run.first_token_step["b"] < 2 * PATIENCE_STEPS + 8 and loader.loads == list("abab")
    assert [len(tokens) for tokens in run.tokens.values()] == [3 * PATIENCE_STEPS] * 2


def test_a_stuck_request_does_not_keep_another_adapter_out():
    run, _ = start(max_loras=2)
    run.submit("stuck", [5], 20, adapter=adapter("a"))
    run.step(3)
    run.worker.receive(Throttle("stuck", True))
    for step in range(3 * PATIENCE_STEPS):
        run.submit(f"busy {step}", [5], 20, adapter=adapter("b"))
        if step == 10:
            run.submit("late", [5], 1, adapter=adapter("c"))
        run.step()
    assert "late" in run.first_token_step


def test_a_failed_load_fails_only_those_with_that_source():
    run, loader = start(max_loras=1)
    loader.errors["/a"] = ModelChanged("gone")
    run.submit("gone", [5], 2, adapter=adapter("a"))
    run.submit("elsewhere", [5], 2, adapter=Adapter("/copy", "a"))
    run.submit("no id", [5], 2, adapter=Adapter("/b"))
    run.finish()
    codes = {name: error.code for name, error in run.failures.items()}
    assert codes == {"gone": "model_changed", "no id": "unsupported_parameter"}
    assert list(run.tokens) == [("elsewhere", 0)]


def test_every_row_has_its_own_adapter_under_random_arrivals_and_aborts():
    rng, (run, loader) = random.Random(0), start(max_loras=3)
    names = "abcdefg"

    def model(batch, sampler_inputs):
        assert len(loader.ids) <= 3
        handles = batch.adapter_handles or [0] * len(batch.first_positions)
        for chunk, handle in zip(batch.chunks(), handles, strict=True):
            if chunk.first_position == 0:
                assert loader.ids.get(handle, "-") == chr(batch.input_ids[chunk.first_row])
        return null_model(batch, sampler_inputs)

    run._model, aborted = model, set()
    for index in range(1500):
        name = rng.choice(f"{names}aaabbb-")
        run.submit(
            str(index), [[ord(name)]], rng.randint(1, 30), adapter=None if name == "-" else adapter(name)
        )
        loader.held = set(rng.sample(names, 3))
        if rng.random() < 0.2:
            aborted.add(victim := str(rng.randint(max(0, index - 20), index)))
            run.worker.receive(Abort(victim))
        run.step()
    loader.held.clear()
    run.finish()
    assert not run.failures and run.first_token_step.keys() | aborted == set(map(str, range(1500)))
