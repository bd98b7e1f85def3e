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
_STEADY_SECONDS = 5.0
_LONGEST_DELAY_SECONDS = 10.0


def restart_delay(failures: int) -> float:
    """`failures` counts the short runs in a row."""
    return 0.0 if failures <= 1 else min(_LONGEST_DELAY_SECONDS, 0.25 * 2.0 ** min(failures - 2, 10))


def touched(path: Path) -> Callable[[], bool]:
    """A sign of life: whether the file has been touched since the last look."""

    def look() -> bool:
        with suppress(FileNotFoundError):
            path.unlink()
            return True
        return False

    return look


class Child:
    def __init__(
        self,
        name: str,
        command: Sequence[str],
        environment: dict[str, str],
        shows_life: Callable[[], bool],
        pass_fds: Sequence[int] = (),
    ) -> None:
        self.name = name
        self.failures = 0
        self.process: subprocess.Popen[bytes] | None = None
        self._command = command
        self._environment = environment
        self._shows_life = shows_life
        self._pass_fds = pass_fds
        self._started_at = self._restart_at = 0.0
        self._silence = 0.0

    def start_if_due(self, now: float) -> None:
        if self.process is None and now >= self._restart_at:
            # In its own session, so that Ctrl-C reaches only the supervisor, which stops Redis last.
            self.process = subprocess.Popen(
                self._command,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                pass_fds=self._pass_fds,
                start_new_session=True,
                preexec_fn=die_with_parent(),
            )
            self._started_at, self._silence = now, 0.0

    def reap(self, now: float) -> int | None:
        """The exit code, if the process has ended since the last call."""
        if self.process is None or (code := self.process.poll()) is None:
            return None
        self.process = None
        self.failures = 1 if now - self._started_at > _STEADY_SECONDS else self.failures + 1
        self._restart_at = now + restart_delay(self.failures)
        return code

    def kill_if_frozen(self, watched_seconds: float, limit: float) -> None:
        if self.process:
            self._silence = 0.0 if self._shows_life() else self._silence + watched_seconds
            if self._silence > limit:
                logger.warning("The %s has shown no life for %g s; killing it.", self.name, limit)
                self.process.kill()


def stop_all(children: Sequence[Child], patience: float) -> None:
    processes = [child.process for child in children if child.process]
    for process in processes:
        process.terminate()
        process.send_signal(signal.SIGCONT)
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(patience)
        process.kill()
        process.wait()
