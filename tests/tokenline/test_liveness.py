"""Frozen, stuck, slow and paused, told apart by counting checks."""

import signal
import sys
from contextlib import contextmanager

import psutil
import pytest
import redis

from tests.support.processes import clean_environment, frozen
from tests.support.waiting import wait_until
from tokenline.runtime import liveness
from tokenline.runtime.liveness import CHECK_SECONDS, RunningClock, StallDetector, read_process_state
from tokenline.supervisor import private_redis
from tokenline.supervisor.child import Child
from tokenline.supervisor.probes import RedisProbes, StageProbes

STALL_TIMEOUT = 20
CHECKS_TO_FREEZE = int(3 / CHECK_SECONDS)
CHECKS_TO_STALL = int(STALL_TIMEOUT / CHECK_SECONDS)


def test_a_value_has_stalled_after_a_timeouts_worth_of_checks_in_a_row():
    detector = StallDetector(timeout=1, check_seconds=0.5)
    assert [detector.has_stalled(value) for value in (0, 0, 1, 1, 1)] == [False] * 4 + [True]


def test_a_timeout_shorter_than_a_check_spares_what_changes():
    detector = StallDetector(timeout=0.1)
    assert not any(map(detector.has_stalled, range(10)))


def test_a_running_clock_leaves_out_its_readers_pauses():
    clock = RunningClock(longest_turn=0.5, clock=iter([10, 10.25, 70, 70.25]).__next__)
    assert [clock.now() for _ in range(3)] == [10.25, 10.75, 11]


@contextmanager
def supervised(command, probes):
    child = Child("child", command, clean_environment(), probes, STALL_TIMEOUT)
    child.start_if_due(0)
    process = child.process
    try:
        yield child
    finally:
        process.kill()
        process.wait()


@pytest.fixture
def silent_stage(tmp_path):
    """It never touches its alive file, like one that holds its GIL."""
    command = [sys.executable, "-S", "-c", "while True: pass"]
    with supervised(command, StageProbes(tmp_path, "stage")) as child:
        yield child


def survives(child, num_checks, caplog, between_checks=lambda: None):
    for _ in range(num_checks):
        between_checks()
        child.kill_if_unresponsive()
    return "killing it" not in caplog.text


def stop(child):
    child.process.send_signal(signal.SIGSTOP)
    process = psutil.Process(child.process.pid)
    threads = [psutil.Process(thread.id) for thread in process.threads()]
    wait_until(lambda: all(thread.status() == psutil.STATUS_STOPPED for thread in threads))


def wait_until_it_has_run(child):
    before = read_process_state(child.process.pid).cpu_nanoseconds
    wait_until(lambda: read_process_state(child.process.pid).cpu_nanoseconds > before)


def test_a_stopped_stage_is_killed_after_three_seconds_of_checks(silent_stage, caplog):
    stop(silent_stage)
    assert survives(silent_stage, CHECKS_TO_FREEZE, caplog)
    survives(silent_stage, 2, caplog)
    assert silent_stage.process.wait(60) == -signal.SIGKILL


def test_a_stage_that_runs_between_stops_is_not_frozen(silent_stage, caplog):
    def run_briefly():
        silent_stage.process.send_signal(signal.SIGCONT)
        wait_until_it_has_run(silent_stage)
        stop(silent_stage)

    assert survives(silent_stage, 3 * CHECKS_TO_FREEZE, caplog, run_briefly)


def test_a_stage_that_holds_its_gil_has_the_whole_stall_timeout(silent_stage, tmp_path, caplog):
    (tmp_path / "stage.ready").touch()
    assert survives(silent_stage, CHECKS_TO_STALL, caplog)
    assert not survives(silent_stage, 1, caplog)


def test_a_successor_has_as_long_to_load_as_the_first(silent_stage, tmp_path, caplog):
    (tmp_path / "stage.ready").touch()
    silent_stage.kill_if_unresponsive()
    silent_stage.process.kill()
    wait_until(lambda: silent_stage.reap(0) is not None)
    silent_stage.start_if_due(0)
    try:
        assert survives(silent_stage, 3 * CHECKS_TO_STALL, caplog)
        assert not survives(silent_stage, 1, caplog)
    finally:
        silent_stage.process.kill()
        silent_stage.process.wait()


def test_with_no_proc_a_stopped_stage_is_still_killed_as_unresponsive(
    silent_stage, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(liveness, "read_process_state", lambda pid: None)
    (tmp_path / "stage.ready").touch()
    with frozen(silent_stage.process):
        assert survives(silent_stage, CHECKS_TO_STALL, caplog)
        assert not survives(silent_stage, 1, caplog)


def test_a_busy_redis_is_spared_and_a_frozen_one_is_killed(tmp_path_factory, caplog):
    folder = tmp_path_factory.mktemp("redis")
    socket_path = folder / "sock"
    command = private_redis.server_command(private_redis.find_server(), folder, socket_path, None)
    # Or it would begin to answer BUSY, which no other long command does.
    with supervised([*command, "--lua-time-limit", "3600000"], RedisProbes(socket_path)) as child:
        wait_until(lambda: private_redis.answers_ping(socket_path))
        child.kill_if_unresponsive()
        connection = redis.UnixDomainSocketConnection(str(socket_path), protocol=2)
        connection.send_command("EVAL", "while true do end", 0)
        wait_until(lambda: not private_redis.answers_ping(socket_path))
        assert survives(child, 2 * CHECKS_TO_STALL, caplog)

        stop(child)
        survives(child, CHECKS_TO_FREEZE + 2, caplog)
        assert child.process.wait(60) == -signal.SIGKILL
