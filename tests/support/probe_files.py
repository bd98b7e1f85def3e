"""Reads a stage's --alive-file and --ready-file. Its watchdog's checks stand in for a clock."""

from tests.support.waiting import wait_until


class ProbeFiles:
    def __init__(self, folder, name):
        self.alive = folder / f"{name}.alive"
        self.ready = folder / f"{name}.ready"
        self.flags = {"alive_file": self.alive, "ready_file": self.ready}

    def wait_for_checks(self, count):
        for _ in range(count):
            self.alive.unlink(missing_ok=True)
            wait_until(self.alive.exists, what="the watchdog's next check")

    def is_ready(self):
        """Whether the file is renewed between two checks."""
        self.ready.unlink(missing_ok=True)
        self.wait_for_checks(2)
        return self.ready.exists()
