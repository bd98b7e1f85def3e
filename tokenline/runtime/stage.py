"""What every stage's process does around its work: settings, logs, signals and a watchdog."""

import argparse
import faulthandler
import logging
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from tokenline.errors import StartupError
from tokenline.protocol.messages import Role, StageStatus
from tokenline.protocol.models import Launch
from tokenline.runtime.collector import tune_garbage_collector
from tokenline.runtime.liveness import CHECK_SECONDS, StallDetector
from tokenline.runtime.logs import configure_logging
from tokenline.runtime.model_options import settings_for
from tokenline.runtime.settings import Settings, add_flags, read_settings
from tokenline.runtime.takeover import Takeover, add_takeover_flags, report_failure, wait_for_takeover
from tokenline.runtime.tracing import Tracer

logger = logging.getLogger(__name__)

# EX_CONFIG: the process has said what is wrong, and would fail the same way again.
STARTUP_EXIT_CODE = 78
# What `python -m` runs for each role.
STAGE_MODULES = {
    "gateway": "gateway",
    "broker": "broker",
    "tokenizer": "tokenizer_workers",
    "worker": "gpu_workers",
    "detokenizer": "detokenizer",
    "launcher": "tokenline.supervisor",
}


def stage_command(role: str) -> list[str]:
    # -P: a folder called gateway or broker in the current directory must not stand in.
    return [sys.executable, "-P", "-m", STAGE_MODULES[role]]


class Stage:
    def __init__(self, role: Role, settings: Settings, flags: argparse.Namespace) -> None:
        self.role = role
        self.settings = settings
        self.flags = flags
        # Of a worker that a launcher runs.
        self.takeover: Takeover | None = None
        self.tracer = Tracer(role, settings.otlp_endpoint)
        # Called from another thread on SIGTERM or SIGINT, just before the process exits.
        self.on_stop: Callable[[], None] = lambda: None
        # Removes what only a successor could use, on any exit but a crash.
        self.clean_up: Callable[[], None] = lambda: None
        # The watchdog's thread calls these two. The count rises with progress inside one turn of the loop.
        self.count_progress: Callable[[], int] = lambda: 0
        self.is_ready: Callable[[], bool] = lambda: False
        # 0 during start-up.
        self.num_progress_reports = 0
        self._host = socket.gethostname()
        self._has_withdrawn = False

    def status(self, **details: Any) -> StageStatus:
        return StageStatus(self.role, os.getpid(), self._host, **details)

    def report_progress(self) -> None:
        """Once this has been called, going --stall-timeout with no progress ends the process."""
        if not self.num_progress_reports:
            tune_garbage_collector()
        self.num_progress_reports += 1

    @property
    def launch(self) -> Launch:
        """With no id for a worker that was started by hand."""
        return self.takeover.launch if self.takeover else Launch("")

    def wait_as_spare(self) -> Takeover:
        """A spare's ready file says that it is waiting."""
        _touch(self.flags.ready_file)
        self.take_over(takeover := wait_for_takeover())
        return takeover

    def take_over(self, takeover: Takeover) -> None:
        self.takeover, self.flags.takeover, self.flags.gpu = takeover, takeover, takeover.gpu
        self.flags.alive_file, self.flags.ready_file = (
            Path(name) if name else None for name in (takeover.alive_file, takeover.ready_file)
        )
        if takeover.launch.model:
            self.settings = settings_for(takeover.launch.model, self.settings)

    def withdraw(self) -> None:
        """Stops being ready, at once and for good."""
        self._has_withdrawn = True
        if self.flags.ready_file:
            with suppress(OSError):
                self.flags.ready_file.unlink()

    def run_watchdog(self, stop_fd: int) -> NoReturn:
        """Runs in a thread, so that a stop need not wait for a long step."""
        stall_detector = StallDetector(self.settings.stall_timeout)
        while not select.select([stop_fd], [], [], CHECK_SECONDS)[0]:
            _touch(self.flags.alive_file)
            if not self.num_progress_reports:
                continue
            if self.is_ready() and not self._has_withdrawn:
                _touch(self.flags.ready_file)
            if stall_detector.has_stalled((self.num_progress_reports, self.count_progress())):
                logger.error("No progress for %g s; exiting to be replaced.", self.settings.stall_timeout)
                faulthandler.dump_traceback()
                os._exit(1)
        try:
            self.clean_up()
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
    parser.add_argument("--ready-file", type=Path, help="the same, but only while it is ready to serve")
    if role == "worker":
        add_takeover_flags(parser)
    flags = parser.parse_args()
    exit_code, stage = 0, None
    try:
        _check_probe_files(flags)
        stage = Stage(role, read_settings(flags), flags)
        if role == "worker" and flags.takeover:
            stage.take_over(flags.takeover)
        configure_logging(role, stage.settings)
        faulthandler.enable()
        stop_fd = signal_pipe([signal.SIGTERM, signal.SIGINT])
        threading.Thread(target=stage.run_watchdog, args=[stop_fd], name="watchdog", daemon=True).start()
        main(stage)
    except StartupError as error:
        print(f"tokenline: {error}", file=sys.stderr, flush=True)
        exit_code = STARTUP_EXIT_CODE
        if stage:
            report_failure(stage.takeover, error)
            stage.clean_up()
    except Exception as error:
        logger.exception("Crashed")
        report_failure(stage.takeover if stage else None, error)
        exit_code = 1
    os._exit(exit_code)


def _touch(path: Path | None) -> None:
    # A failure shows as a stale file. It must not end the watchdog, which also handles signals.
    if path:
        with suppress(OSError):
            path.touch()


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
