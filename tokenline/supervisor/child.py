"""One supervised process, and when to kill or restart it."""

import logging
import signal
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from tokenline.runtime.subprocesses import die_with_parent

logger = logging.getLogger(__name__)

# A run this long counts as a success, and the next restart is immediate.
_STABLE_RUN_SECONDS = 5.0
_MAX_RESTART_DELAY_SECONDS = 10.0


def restart_delay(failures: int) -> float:
    """`failures` counts the short runs in a row."""
    if failures <= 1:
        return 0.0
    doublings = min(failures - 2, 10)
    return min(_MAX_RESTART_DELAY_SECONDS, 0.25 * 2.0**doublings)


def file_probe(path: Path) -> Callable[[], bool]:
    """A liveness probe: whether the file has been touched since the last call."""

    def probe() -> bool:
        with suppress(FileNotFoundError):
            path.unlink()
            return True
        return False

    return probe


class Child:
    def __init__(
        self,
        name: str,
        command: Sequence[str],
        environment: dict[str, str],
        liveness_probe: Callable[[], bool],
        pass_fds: Sequence[int] = (),
    ) -> None:
        self.name = name
        self.failures = 0
        self.process: subprocess.Popen[bytes] | None = None
        self._command = command
        self._environment = environment
        self._liveness_probe = liveness_probe
        self._pass_fds = pass_fds
        self._started_at = 0.0
        self._restart_at = 0.0
        self._unresponsive_seconds = 0.0

    def start_if_due(self, now: float) -> None:
        if self.process is None and now >= self._restart_at:
            # In a new session, so that Ctrl-C reaches only the supervisor, which stops Redis last.
            self.process = subprocess.Popen(
                self._command,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                pass_fds=self._pass_fds,
                start_new_session=True,
                preexec_fn=die_with_parent(),
            )
            self._started_at = now
            self._unresponsive_seconds = 0.0

    def reap(self, now: float) -> int | None:
        """The exit code, if the process has ended since the last call."""
        exit_code = self.process.poll() if self.process else None
        if exit_code is None:
            return None
        self.process = None
        self.failures = 1 if now - self._started_at > _STABLE_RUN_SECONDS else self.failures + 1
        self._restart_at = now + restart_delay(self.failures)
        return exit_code

    def kill_if_frozen(self, probe_interval: float, timeout: float) -> None:
        if self.process is None:
            return
        if self._liveness_probe():
            self._unresponsive_seconds = 0.0
        else:
            self._unresponsive_seconds += probe_interval
        if self._unresponsive_seconds > timeout:
            logger.warning("The %s has been unresponsive for %g s; killing it.", self.name, timeout)
            self.process.kill()


def stop_all(children: Sequence[Child], grace_seconds: float) -> None:
    processes = [child.process for child in children if child.process]
    for process in processes:
        process.terminate()
        process.send_signal(signal.SIGCONT)
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(grace_seconds)
        process.kill()
        process.wait()
