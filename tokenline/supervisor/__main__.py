"""A launcher as a stage of its own, for a host or a container that has only workers."""

import shutil
import tempfile
import threading
import time
from pathlib import Path

from tokenline.errors import StartupError
from tokenline.runtime.liveness import CHECK_SECONDS
from tokenline.runtime.stage import Stage, run_stage
from tokenline.supervisor.launcher import Launcher

_POLL_SECONDS = 0.05


def main(stage: Stage) -> None:
    folder = Path(tempfile.mkdtemp(prefix="tokenline-launcher-"))
    # Taken for good by the thread that stops the stage.
    turn = threading.Lock()
    stage.clean_up = lambda: shutil.rmtree(folder, ignore_errors=True)
    launcher, is_welcomed = Launcher(stage, folder), stage.is_ready
    has_been_ready, probed_at = False, time.monotonic()

    def clean_up() -> None:
        turn.acquire()
        launcher.stop()
        shutil.rmtree(folder, ignore_errors=True)

    # Once it has been ready, a model that is loading does not take the others out of service.
    stage.clean_up, stage.is_ready = clean_up, lambda: has_been_ready and is_welcomed()
    while True:
        with turn:
            now = time.monotonic()
            launcher.tend(now, may_start_spare=has_been_ready)
            own = launcher.failed_own_launch()
            if own and own.failure and not has_been_ready:
                raise StartupError("The worker cannot start." if own.has_said_why else own.failure.message)
            has_been_ready = has_been_ready or (launcher.is_ready and launcher.has_plan)
            if now - probed_at >= CHECK_SECONDS:
                probed_at = now
                for child in launcher.children:
                    child.kill_if_unresponsive()
        time.sleep(_POLL_SECONDS)


run_stage("launcher", main)
