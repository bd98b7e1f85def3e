"""What every stage's process does around its work: settings, logs, signals and a watchdog."""

import argparse
import faulthandler
import gc
import logging
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from tokenline.errors import StartupError
from tokenline.protocol.messages import Role, StageStatus
from tokenline.runtime.logs import configure_logging
from tokenline.runtime.settings import Settings, add_flags, read_settings
from tokenline.runtime.tracing import Tracer

logger = logging.getLogger(__name__)

# EX_CONFIG: the process has said what is wrong, and would fail the same way again.
STARTUP_EXIT_CODE = 78
WATCHDOG_SECONDS = 0.5
# What `python -m` runs for each role.
STAGE_MODULES = {
    "gateway": "gateway",
    "broker": "broker",
    "tokenizer": "tokenizer_workers",
    "worker": "gpu_workers",
    "detokenizer": "detokenizer",
}


def stage_command(role: str) -> list[str]:
    # -P: a folder called gateway or broker in the current directory must not stand in.
    return [sys.executable, "-P", "-m", STAGE_MODULES[role]]


class Stage:
    def __init__(self, role: Role, settings: Settings, flags: argparse.Namespace) -> None:
        self.role = role
        self.settings = settings
        self.flags = flags
        self.tracer = Tracer(role, settings.otlp_endpoint)
        # Called from another thread on SIGTERM or SIGINT, just before the process exits.
        self.on_stop: Callable[[], None] = lambda: None
        self._host = socket.gethostname()
        # Turns of the watchdog since the last progress. None during start-up.
        self._idle_turns: int | None = None

    def status(self, **details: Any) -> StageStatus:
        return StageStatus(self.role, os.getpid(), self._host, **details)

    def report_progress(self) -> None:
        """Once this has been called, going --stall-timeout without it ends the process."""
        if self._idle_turns is None:
            # Start-up is over. A collection stops every stream, for longer the more objects it walks.
            gc.freeze()
            gc.set_threshold(20_000, 20, 50)
        self._idle_turns = 0

    def run_watchdog(self, stop_fd: int) -> NoReturn:
        """Runs in a thread, so that a stop need not wait for a long step."""
        while not select.select([stop_fd], [], [], WATCHDOG_SECONDS)[0]:
            if self.flags.alive_file:
                self.flags.alive_file.touch()
            if self._idle_turns is None:
                continue
            if self.flags.ready_file:
                self.flags.ready_file.touch()
            # Counted, not timed: a machine that was suspended has not stalled.
            self._idle_turns += 1
            if self._idle_turns * WATCHDOG_SECONDS > self.settings.stall_timeout:
                logger.error("No progress for %g s; exiting to be replaced.", self.settings.stall_timeout)
                faulthandler.dump_traceback()
                os._exit(1)
        try:
            self.on_stop()
        finally:
            os._exit(0)


def run_stage(
    role: Role, main: Callable[[Stage], None], parser: argparse.ArgumentParser | None = None
) -> NoReturn:
    """A stage keeps nothing that Redis lacks, so every way out is an immediate exit."""
    parser = parser or argparse.ArgumentParser()
    parser.prog = f"tokenline stage {role}"
    parser.description = f"One Tokenline {role}."
    add_flags(parser)
    parser.add_argument("--alive-file", type=Path, help="touched twice a second while the process runs")
    parser.add_argument("--ready-file", type=Path, help="the same, but only once it has started up")
    flags = parser.parse_args()
    exit_code = 0
    try:
        _check_probe_files(flags)
        stage = Stage(role, read_settings(flags), flags)
        configure_logging(role, stage.settings)
        faulthandler.enable()
        stop_fd = signal_pipe([signal.SIGTERM, signal.SIGINT])
        threading.Thread(target=stage.run_watchdog, args=[stop_fd], name="watchdog", daemon=True).start()
        main(stage)
    except StartupError as error:
        print(f"tokenline: {error}", file=sys.stderr, flush=True)
        exit_code = STARTUP_EXIT_CODE
    except Exception:
        logger.exception("Crashed")
        exit_code = 1
    os._exit(exit_code)


def _check_probe_files(flags: argparse.Namespace) -> None:
    """Also removes what an earlier process left, which would pass for this one's."""
    for path in filter(None, [flags.alive_file, flags.ready_file]):
        try:
            path.touch()
            path.unlink(missing_ok=True)
        except OSError as error:
            raise StartupError(f"Cannot write {path}: {error.strerror}.") from error


def signal_pipe(numbers: list[signal.Signals]) -> int:
    """Becomes readable on these signals, and on any other that has a handler."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    for number in numbers:
        signal.signal(number, lambda *_: None)
    return reader
