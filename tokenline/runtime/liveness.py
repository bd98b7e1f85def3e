"""Tells a process that is stuck or frozen from one that is slow.

Time in which the observer was itself paused is never held against what it observes.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

# How often watchdogs and the supervisor look.
CHECK_SECONDS = 0.5
_MIN_FREEZE_TIMEOUT_SECONDS = 3.0
_UNSEEN = object()


def freeze_timeout(stall_timeout: float) -> float:
    """Seconds for which a process may be stopped before it is replaced."""
    return max(_MIN_FREEZE_TIMEOUT_SECONDS, stall_timeout * 3 / 20)


class StallDetector:
    """Watches a value that changes with progress. It counts checks, and reads no clock."""

    def __init__(self, timeout: float, check_seconds: float = CHECK_SECONDS) -> None:
        self.timeout = timeout
        self._check_seconds = check_seconds
        self._last_value = _UNSEEN
        self._checks_unchanged = 0

    def has_stalled(self, value: object) -> bool:
        """Call it once every `check_seconds`."""
        self._checks_unchanged = self._checks_unchanged + 1 if value == self._last_value else 0
        self._last_value = value
        return self._checks_unchanged * self._check_seconds >= self.timeout


class ProcessState(NamedTuple):
    # The main thread's, as ps shows it.
    code: str
    # Of all threads.
    cpu_nanoseconds: int

    @property
    def is_stopped(self) -> bool:
        """By a signal or a debugger."""
        return self.code in ("T", "t")

    @property
    def waits_for_core_or_disk(self) -> bool:
        return self.code in ("R", "D")


def read_process_state(pid: int) -> ProcessState | None:
    """Asks the kernel, so it works while the process holds its GIL. None where there is no /proc."""
    try:
        # The state follows the program's name, which may itself hold brackets.
        code = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0]
        # What clock_getcpuclockid gives on Linux. The times in /proc are only to 10 ms.
        cpu_clock = (~pid << 3) | 2
        return ProcessState(code.decode(), time.clock_gettime_ns(cpu_clock))
    except (OSError, IndexError):
        return None


class FreezeDetector:
    """A process is frozen when it stays stopped. One that runs between stops is only throttled."""

    def __init__(self, pid: int, stall_timeout: float) -> None:
        self._pid = pid
        self._stall_detector = StallDetector(freeze_timeout(stall_timeout))

    def is_frozen(self) -> bool:
        """Call it once every CHECK_SECONDS."""
        state = read_process_state(self._pid)
        if state is None:
            return False
        return self._stall_detector.has_stalled(state.cpu_nanoseconds) and state.is_stopped


class RunningClock:
    """Monotonic seconds, less the pauses of the loop that reads it at least every `longest_turn`."""

    def __init__(self, longest_turn: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._longest_turn = longest_turn
        self._clock = clock
        self._read_at = clock()
        self._seconds_paused = 0.0

    def now(self) -> float:
        now = self._clock()
        self._seconds_paused += max(0.0, now - self._read_at - self._longest_turn)
        self._read_at = now
        return now - self._seconds_paused
