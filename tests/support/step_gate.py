"""Lets a test hold and release the steps of a server's workers, so that none counts on a model being slow."""

import fcntl
import time
from contextlib import contextmanager

from gpu_workers.worker import Worker
from tests.support.waiting import wait_until

# Names the gate's file to worker processes.
VARIABLE = "TEST_STEP_GATE"
_OPEN = -1


class StepGate:
    """A file with the number of steps that workers may still take. A restarted worker finds it as it was."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def hold(self):
        """A step that has already begun still ends, so hold before submitting."""
        self._update(lambda left: 0)

    def release(self):
        self._update(lambda left: _OPEN)

    @contextmanager
    def held(self):
        self.hold()
        try:
            yield self
        finally:
            self.release()

    def allow(self, steps):
        """Returns once the workers have begun this many steps between them. They are then held again."""
        self._update(lambda left: steps)
        wait_until(lambda: self._steps_left() == 0, what=f"{steps} steps to be taken")

    def take(self):
        """For a worker: whether it may take a step now."""
        return self._update(lambda left: left - 1 if left > 0 else left) != 0

    def _steps_left(self):
        return self._update(lambda left: left)

    def _update(self, change):
        """Returns the count as it was. A frozen worker could keep a lock, so only a change takes it."""
        with self.path.open("r+b", buffering=0) as file:
            before = _read(file)
            if change(before) != before:
                fcntl.flock(file, fcntl.LOCK_EX)
                before = _read(file)
                file.seek(0)
                file.write(b"%10d" % change(before))
        return before


def _read(file):
    file.seek(0)
    return int(file.read() or _OPEN)


class GatedWorker(Worker):
    """While held it still sends heartbeats, and takes assignments and aborts."""

    def __init__(self, engine, gate, on_idle):
        super().__init__(engine)
        self._gate = gate
        self._on_idle = on_idle

    def step(self):
        if self._gate.take():
            super().step()
        else:
            self._on_idle()
            time.sleep(0.005)
