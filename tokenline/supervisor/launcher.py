"""Runs the workers that the broker's plan names, and a spare process to take the place of the next one."""

import logging
import os
import subprocess
from dataclasses import replace
from itertools import count
from pathlib import Path

from tokenline.protocol.messages import StageStatus, Welcome
from tokenline.protocol.models import DEFAULT_LAUNCH, Launch, LaunchPlan
from tokenline.runtime.broker_link import BrokerLink
from tokenline.runtime.kv_folders import KVFolders
from tokenline.runtime.stage import Stage, stage_command
from tokenline.runtime.subprocesses import exit_text
from tokenline.runtime.takeover import SPARE_FLAG
from tokenline.supervisor.child import GRACE_SECONDS, Child, stop_all
from tokenline.supervisor.launch import LaunchedWorkers
from tokenline.supervisor.probes import StageProbes
from tokenline.supervisor.version_pins import VersionPins

logger = logging.getLogger(__name__)


class Launcher:
    """It starts its own `--model` at once. A plan that does not want that comes before it has loaded."""

    def __init__(self, stage: Stage, folder: Path) -> None:
        self.launches: dict[str, LaunchedWorkers] = {}
        self.has_plan = False
        self._stage = stage
        self._settings = settings = stage.settings
        self._folder = folder
        self._serials = count()
        # As it was first loaded.
        self._own = Launch(DEFAULT_LAUNCH)
        # With the time at which they are killed.
        self._stopping: dict[LaunchedWorkers, float] = {}
        self._pins = VersionPins(settings)
        probes = StageProbes(folder, "spare")
        self._spare = Child(
            name="spare worker",
            command=[*stage_command("worker"), *probes.flags, SPARE_FLAG],
            environment=os.environ | settings.to_environment(),
            probes=probes,
            stall_timeout=settings.stall_timeout,
            stdin=subprocess.PIPE,
        )
        self._add(Launch(DEFAULT_LAUNCH))
        self._link = BrokerLink(stage, self._status)

    @property
    def children(self) -> list[Child]:
        launches = [*self.launches.values(), *self._stopping]
        return [self._spare, *(child for launch in launches for child in launch.children)]

    @property
    def num_workers_expected(self) -> int:
        return sum(
            len(each.children)
            for each in self.launches.values()
            if not (each.failure or each.launch.is_trial)
        )

    @property
    def is_ready(self) -> bool:
        return all(each.is_ready or each.failure or each.launch.is_trial for each in self.launches.values())

    def failed_own_launch(self) -> LaunchedWorkers | None:
        """With an admin key, only a plan can tell whether its own `--model` is still wanted."""
        own = self.launches.get(DEFAULT_LAUNCH)
        return own if own and own.failure and (self.has_plan or not self._settings.admin_key) else None

    def tend(self, now: float, may_start_spare: bool) -> None:
        plans = [
            each.plan for each in self._link.receive(wait=False) if isinstance(each, Welcome) and each.plan
        ]
        if plans:
            self._follow(plans[-1], now)
        if (exit_code := self._spare.reap(now)) is not None:
            logger.warning("The %s %s; restarting it.", self._spare.name, exit_text(exit_code))
        self._tend_stopping(now)
        for launch in self.launches.values():
            launch.tend(self._spare, self._settings.tensor_parallel, now)
        # Not while a worker is starting, which needs the cores more.
        wants_spare = self._settings.spare_worker and may_start_spare and self._spare.is_due(now)
        if wants_spare and all(each.is_ready or each.failure for each in self.launches.values()):
            self._spare.start_if_due(now)

    def stop(self) -> None:
        stop_all(self.children, GRACE_SECONDS)
        KVFolders(self._settings).remove_servers_orphans()

    def _status(self) -> StageStatus:
        launches = tuple(each.status() for each in [*self.launches.values(), *self._stopping])
        return self._stage.status(
            model=self._settings.model_source, model_names=self._settings.model_names, launches=launches
        )

    def _follow(self, plan: LaunchPlan, now: float) -> None:
        self.has_plan = True
        self._pins.follow(plan.pinned, now)
        wanted = {launch.id: launch for launch in plan.launches}
        if own := wanted.get(DEFAULT_LAUNCH):
            self._own = wanted[DEFAULT_LAUNCH] = replace(
                own,
                fingerprint=self._own.fingerprint or own.fingerprint,
                adapter_ids=self._own.adapter_ids or own.adapter_ids,
            )
        for launch_id in self.launches.keys() - wanted.keys():
            unwanted = self.launches.pop(launch_id)
            self._stopping[unwanted] = now + GRACE_SECONDS
            for child in unwanted.children:
                child.ask_to_stop()
        for launch in wanted.values():
            if launch.id in self.launches:
                self.launches[launch.id].launch = launch
            else:
                self._add(launch)

    def _add(self, launch: Launch) -> None:
        file_stem = self._folder / f"worker-{next(self._serials)}"
        self.launches[launch.id] = LaunchedWorkers(launch, self._settings, file_stem)

    def _tend_stopping(self, now: float) -> None:
        for launch, kill_at in list(self._stopping.items()):
            for child in launch.children:
                child.reap(now)
                if child.process and now > kill_at:
                    child.process.kill()
            if not any(child.process for child in launch.children):
                launch.remove_files()
                del self._stopping[launch]
