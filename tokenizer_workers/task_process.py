"""One task in a forked process, under limits that the kernel enforces.

A thread could not be stopped inside a template or llguidance, nor kept from using all the memory.
A fork has the tokenizer and the compiled template already, and takes a few milliseconds.
"""

import faulthandler
import logging
import mmap
import os
import re
import resource
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from tokenizer_workers.progress import OnStep
from tokenline.errors import InvalidRequest, RequestCrashed, TokenlineError, Unavailable
from tokenline.runtime.subprocesses import die_with_parent, exit_text

logger = logging.getLogger(__name__)

_OUT_OF_MEMORY_EXIT_CODE = 2
# Half of the usual, so that a grammar that compiles here cannot overflow a worker's stack.
_STACK_BYTES = 4 << 20
_MAX_PARAM_BYTES = 64
_READ_BYTES = 1 << 20


@dataclass(frozen=True)
class ProcessLimits:
    cpu_seconds: float
    # Whether each step of the work gets `cpu_seconds` anew.
    is_cpu_per_step: bool
    # For a process that is stuck without using the CPU.
    wall_seconds: float
    # On top of what it shares with the stage.
    memory_bytes: int


class TaskProcess:
    def __init__(self, work: Callable[[OnStep], bytes], limits: ProcessLimits) -> None:
        self.output = bytearray()
        self.exit_code: int | None = None
        self.deadline = time.monotonic() + limits.wall_seconds
        self._limits = limits
        # The field that the process is working on, in shared memory so that it outlasts the process.
        self._param = mmap.mmap(-1, _MAX_PARAM_BYTES)
        set_death_signal = die_with_parent()
        self.output_fd, write_fd = os.pipe()
        try:
            self._pid = os.fork()
        except OSError:
            os.close(self.output_fd)
            os.close(write_fd)
            raise
        if self._pid == 0:
            self._run_child(work, write_fd, set_death_signal)
        os.close(write_fd)
        os.set_blocking(self.output_fd, False)

    def poll(self) -> bool:
        """Reads some of its output, and says whether it has ended. Never waits for it."""
        try:
            chunk = os.read(self.output_fd, _READ_BYTES)
        except BlockingIOError:
            return False
        if chunk:
            self.output += chunk
            return False
        os.close(self.output_fd)
        self.exit_code = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        return True

    def kill(self) -> None:
        os.kill(self._pid, signal.SIGKILL)

    def error(self) -> TokenlineError:
        """Why it ended without an answer."""
        assert self.exit_code
        param = self._param[:].rstrip(b"\0").decode() or None
        subject = f"`{param}`" if param else "The request"
        limits = self._limits
        if self.exit_code == -signal.SIGPROF:
            return InvalidRequest(
                f"{subject} takes more than {limits.cpu_seconds:g} s (--stall-timeout) to process.", param
            )
        # Rust aborts when it cannot allocate.
        if self.exit_code in (_OUT_OF_MEMORY_EXIT_CODE, -signal.SIGABRT):
            return InvalidRequest(
                f"{subject} takes more than {limits.memory_bytes >> 20} MiB to process.", param
            )
        if self.exit_code == -signal.SIGSEGV:
            return InvalidRequest(f"{subject} is nested too deeply to process.", param)
        if self.exit_code == -signal.SIGKILL:
            return Unavailable("The process that was tokenizing the request was killed.")
        return RequestCrashed(f"The process that was tokenizing the request {exit_text(self.exit_code)}.")

    def _run_child(
        self, work: Callable[[OnStep], bytes], write_fd: int, set_death_signal: Callable[[], None] | None
    ) -> NoReturn:
        exit_code = 1
        try:
            if set_death_signal:
                set_death_signal()
            _detach_from_stage(keep_fd=write_fd)
            _limit_memory(self._limits.memory_bytes)
            # SIGPROF ends the process, even in the middle of native code.
            signal.setitimer(signal.ITIMER_PROF, self._limits.cpu_seconds)
            output = work(self._on_step)
            with open(write_fd, "wb", closefd=False) as pipe:
                pipe.write(output)
            exit_code = 0
        except MemoryError:
            exit_code = _OUT_OF_MEMORY_EXIT_CODE
        except Exception:
            logger.exception("A task crashed")
        finally:
            os._exit(exit_code)

    def _on_step(self, param: str, size: float) -> None:
        self._param[:] = param.encode()[:_MAX_PARAM_BYTES].ljust(_MAX_PARAM_BYTES, b"\0")
        if self._limits.is_cpu_per_step:
            signal.setitimer(signal.ITIMER_PROF, self._limits.cpu_seconds)


def _detach_from_stage(keep_fd: int) -> None:
    signal.set_wakeup_fd(-1)
    # A stage that is told to stop takes this process with it, and the request goes on elsewhere.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    # Passing a limit is no crash, so it leaves neither a traceback nor a core file.
    faulthandler.disable()
    _lower_limit(resource.RLIMIT_CORE, 0)
    # The broker learns of a stage's death when its connection closes.
    for fd in map(int, os.listdir("/dev/fd")):
        if fd > 2 and fd != keep_fd:
            with suppress(OSError):
                os.close(fd)


def _limit_memory(extra_bytes: int) -> None:
    _lower_limit(resource.RLIMIT_STACK, _STACK_BYTES)
    # Only Linux has this file, and only there does the limit cover all of the heap.
    with suppress(OSError):
        if in_use := re.search(r"VmData:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            _lower_limit(resource.RLIMIT_DATA, int(in_use[1]) * 1024 + extra_bytes)


def _lower_limit(kind: int, limit: int) -> None:
    soft, hard = resource.getrlimit(kind)
    if soft == resource.RLIM_INFINITY or limit < soft:
        resource.setrlimit(kind, (limit, hard))
