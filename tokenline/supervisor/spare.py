"""Keeps one worker process waiting with its imports done, to take the place of the next one that dies."""

import logging

from tokenline.runtime.subprocesses import exit_text
from tokenline.runtime.takeover import Takeover
from tokenline.supervisor.child import Child

logger = logging.getLogger(__name__)


class SpareWorker:
    def __init__(self, child: Child, takeovers: dict[Child, Takeover]) -> None:
        """`takeovers` has each worker."""
        self.child = child
        self._takeovers = takeovers

    def reap(self, now: float) -> None:
        if (exit_code := self.child.reap(now)) is not None:
            logger.warning("The %s %s; restarting it.", self.child.name, exit_text(exit_code))

    def replace_if_due(self, child: Child, now: float) -> None:
        """Even a spare that is still importing is ahead of a new process."""
        if child in self._takeovers and child.is_due(now) and self.child.process:
            child.take_process_of(self.child, self._takeovers[child], now)

    def start_if_due(self, now: float) -> None:
        """Not while a worker is starting, which needs the cores more."""
        if self.child.is_due(now) and all(worker.is_ready for worker in self._takeovers):
            self.child.start_if_due(now)
