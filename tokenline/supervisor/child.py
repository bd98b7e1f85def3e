"""One supervised process, and when to kill or restart it."""

import logging
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress

from tokenline.runtime.liveness import CHECK_SECONDS, FreezeDetector
from tokenline.runtime.subprocesses import die_with_parent
from tokenline.runtime.takeover import Takeover
from tokenline.supervisor.probes import Probes

logger = logging.getLogger(__name__)

# For a stage to exit once it has been told to.
GRACE_SECONDS = 4
# A run this long counts as a success, and the next restart is immediate.
_STABLE_RUN_SECONDS = 5.0
_MAX_RESTART_DELAY_SECONDS = 10.0
_MIN_LIVENESS_TIMEOUT_SECONDS = 4
# A load from a cold disk can hold the GIL for a long while.
_MIN_STARTUP_LIVENESS_TIMEOUT_SECONDS = 60


def restart_delay(failures: int) -> float:
    """`failures` counts the short runs in a row."""
    if failures <= 1:
        return 0.0
    doublings = min(failures - 2, 10)
    return min(_MAX_RESTART_DELAY_SECONDS, 0.25 * 2.0**doublings)


def liveness_timeout(stall_timeout: float, has_been_ready: bool) -> float:
    """For a process that is not frozen, yet whose own watchdog cannot run."""
    if has_been_ready:
        return max(_MIN_LIVENESS_TIMEOUT_SECONDS, stall_timeout)
    return max(_MIN_STARTUP_LIVENESS_TIMEOUT_SECONDS, 3 * stall_timeout)


class Child:
    def __init__(
        self,
        name: str,
        command: Sequence[str],
        environment: dict[str, str],
        probes: Probes,
        stall_timeout: float,
        pass_fds: Sequence[int] = (),
        stdin: int = subprocess.DEVNULL,
    ) -> None:
        self.name = name
        self.failures = 0
        self.process: subprocess.Popen[bytes] | None = None
        self._command = command
        self._environment = environment
        self._probes = probes
        self._stall_timeout = stall_timeout
        self._pass_fds = pass_fds
        self._stdin = stdin
        self._started_at = 0.0
        self._restart_at = 0.0
        self._unresponsive_seconds = 0.0
        self._has_been_ready = False
        self._freeze_detector: FreezeDetector | None = None

    @property
    def is_ready(self) -> bool:
        return self.process is not None and self._probes.is_ready()

    def is_due(self, now: float) -> bool:
        return self.process is None and now >= self._restart_at

    def start_if_due(self, now: float, more_flags: Sequence[str] = ()) -> None:
        if self.is_due(now):
            self._probes.reset()
            # In a new session, so that Ctrl-C reaches only the supervisor, which stops Redis last.
            process = subprocess.Popen(
                [*self._command, *more_flags],
                env=self._environment,
                stdin=self._stdin,
                pass_fds=self._pass_fds,
                start_new_session=True,
                preexec_fn=die_with_parent(),
            )
            self._watch(process, now)

    def take_process_of(self, spare: "Child", takeover: Takeover, now: float) -> None:
        """In place of starting one."""
        assert spare.process
        process, spare.process, spare.failures = spare.process, None, 0
        spare._probes.reset()
        self._probes.reset()
        takeover.send_to(process)
        self._watch(process, now)

    def _watch(self, process: "subprocess.Popen[bytes]", now: float) -> None:
        self.process = process
        self._started_at = now
        self._unresponsive_seconds = 0.0
        self._has_been_ready = False
        self._freeze_detector = FreezeDetector(process.pid, self._stall_timeout)

    def reap(self, now: float) -> int | None:
        """The exit code, if the process has ended since the last call."""
        exit_code = self.process.poll() if self.process else None
        if exit_code is None:
            return None
        self.process = None
        self.failures = 1 if now - self._started_at > _STABLE_RUN_SECONDS else self.failures + 1
        self._restart_at = now + restart_delay(self.failures)
        return exit_code

    def kill_if_unresponsive(self) -> None:
        """Call it once every CHECK_SECONDS. Calls are counted, so the caller's own pauses do no harm."""
        if self.process is None or self._freeze_detector is None:
            return
        self._has_been_ready = self._has_been_ready or self._probes.is_ready()
        if self._probes.is_alive(self.process.pid):
            self._unresponsive_seconds = 0.0
        else:
            self._unresponsive_seconds += CHECK_SECONDS
        timeout = liveness_timeout(self._stall_timeout, self._has_been_ready)
        if self._freeze_detector.is_frozen():
            logger.warning("The %s is frozen; killing it.", self.name)
            self.process.kill()
        elif self._unresponsive_seconds > timeout:
            logger.warning("The %s has been unresponsive for %g s; killing it.", self.name, timeout)
            self.process.kill()

    def ask_to_stop(self, number: signal.Signals = signal.SIGTERM) -> None:
        if self.process:
            self.process.send_signal(number)
            self.process.send_signal(signal.SIGCONT)


def stop_all(children: Sequence[Child], grace_seconds: float) -> None:
    for child in children:
        child.ask_to_stop()
    for process in [child.process for child in children if child.process]:
        with suppress(subprocess.TimeoutExpired):
            process.wait(grace_seconds)
        process.kill()
        process.wait()
