"""The workers of one launch, and what their deaths say about it."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

from tokenline.protocol.models import Launch, LaunchStatus
from tokenline.runtime.model_options import settings_for
from tokenline.runtime.settings import Settings
from tokenline.runtime.stage import STARTUP_EXIT_CODE, stage_command
from tokenline.runtime.subprocesses import exit_text
from tokenline.runtime.takeover import StartupFailure, Takeover
from tokenline.supervisor.child import Child
from tokenline.supervisor.probes import StageProbes

logger = logging.getLogger(__name__)

MAX_CRASHES_BEFORE_READY = 3


@dataclass(eq=False)
class _Slot:
    child: Child
    probes: StageProbes
    error_file: Path
    gpu: int
    # Since it was last ready.
    num_crashes: int = 0


class LaunchedWorkers:
    def __init__(self, launch: Launch, own: Settings, file_stem: Path) -> None:
        self.launch = launch
        self.settings = settings_for(launch.model, own) if launch.model else own
        # Why it cannot start, as long as that is so.
        self.failure: StartupFailure | None = None
        # Whether the worker has printed that itself.
        self.has_said_why = False
        self._slots = [self._make_slot(own, file_stem, index) for index in range(self.settings.workers)]

    @property
    def children(self) -> list[Child]:
        return [slot.child for slot in self._slots]

    @property
    def is_ready(self) -> bool:
        return all(child.is_ready for child in self.children)

    def status(self) -> LaunchStatus:
        message, is_out_of_memory = self.failure or StartupFailure("")
        return LaunchStatus(
            self.launch.id, len(self._slots), self.launch.fingerprint, message, is_out_of_memory
        )

    def tend(self, spare: Child, spare_ranks: int, now: float) -> None:
        for slot in self._slots:
            if (self.failure or slot.num_crashes) and slot.child.is_ready and not self.launch.is_trial:
                self.failure, slot.num_crashes = None, 0
            if (exit_code := slot.child.reap(now)) is not None:
                self._on_exit(slot, exit_code)
            if slot.child.is_due(now) and not (self.failure and self.launch.is_trial):
                probes = slot.probes
                files = map(str, (probes.alive_file, probes.ready_file, slot.error_file))
                takeover = Takeover(self.launch, slot.gpu, *files)
                # Even a spare that is still importing is ahead of a new process.
                if spare.process and spare_ranks == self.settings.tensor_parallel:
                    slot.child.take_process_of(spare, takeover, now)
                else:
                    self._start(slot, takeover, now)

    def remove_files(self) -> None:
        for slot in self._slots:
            for path in (slot.probes.alive_file, slot.probes.ready_file, slot.error_file):
                path.unlink(missing_ok=True)

    def _make_slot(self, own: Settings, file_stem: Path, index: int) -> _Slot:
        probes = StageProbes(file_stem.parent, f"{file_stem.name}-{index}")
        name = f"worker for {self.launch.model.source}" if self.launch.model else "worker"
        child = Child(
            name, stage_command("worker"), os.environ | own.to_environment(), probes, own.stall_timeout
        )
        return _Slot(
            child, probes, probes.alive_file.with_suffix(".error"), index * self.settings.tensor_parallel
        )

    def _start(self, slot: _Slot, takeover: Takeover, now: float) -> None:
        try:
            slot.child.start_if_due(now, [takeover.as_flag()])
        except OSError as error:
            self.failure = StartupFailure(f"The {slot.child.name} cannot be started: {error.strerror}.")

    def _on_exit(self, slot: _Slot, exit_code: int) -> None:
        said = StartupFailure.take_from(slot.error_file)
        was_ready = slot.probes.is_ready()
        slot.num_crashes = 0 if was_ready else slot.num_crashes + 1
        what_happened = f"The {slot.child.name} {exit_text(exit_code)}"
        self.has_said_why = exit_code == STARTUP_EXIT_CODE
        if self.has_said_why:
            self.failure = said or StartupFailure(f"{what_happened}.")
        elif slot.num_crashes >= MAX_CRASHES_BEFORE_READY:
            cause = f" {said.message}" if said else ""
            self.failure = StartupFailure(f"{what_happened} each time that it was started.{cause}")
        else:
            logger.warning("%s; restarting it.", what_happened)
