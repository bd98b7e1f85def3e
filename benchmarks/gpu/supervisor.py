"""Runs a benchmark's parts in a child process, within a time limit.

A CUDA error spoils its whole process, and a hung kernel cannot be interrupted. So after either, the
remaining parts get a new child.
"""

import json
import queue
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

Result = dict[str, Any]

# The child prints its results as lines of JSON, and this line after each part.
END_OF_PART = "end of part"
# The child's exit code when no part could run on this machine.
CANNOT_RUN = 78


def run_parts(
    command: Sequence[str], parts: Sequence[str], seconds: float, part_seconds: float
) -> Iterator[Result]:
    """`command` takes the names of the parts to run as its last arguments."""
    started = time.monotonic()
    deadline = started + seconds
    child: _Child | None = None
    try:
        for index, part in enumerate(parts):
            if time.monotonic() >= deadline:
                yield {"part": part, "passed": False, "error": "not run: out of time"}
                continue
            child = child or _Child([*command, *parts[index:]])
            for result in child.results(min(deadline, time.monotonic() + part_seconds)):
                yield {"part": part, **result, "at_s": round(time.monotonic() - started)}
            if child.process.returncode == CANNOT_RUN:
                return
            if child.process.returncode is not None:
                child = None
    finally:
        if child:
            child.stop()


class _Child:
    def __init__(self, command: list[str]) -> None:
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        # None marks the end of its output.
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    def results(self, deadline: float) -> Iterator[Result]:
        """Of the part that is running. If that part does not reach its end, the child is gone afterwards."""
        reported_error = False
        while True:
            try:
                line = self._lines.get(timeout=max(0, deadline - time.monotonic()))
            except queue.Empty:
                self.stop()
                yield {"passed": False, "error": "stopped: out of time"}
                return
            if line is None:
                code = self.process.wait()
                if not reported_error:
                    yield {"passed": False, "error": f"its process ended with code {code}"}
                return
            if line == END_OF_PART:
                return
            # Libraries may print too.
            if line.startswith('{"'):
                result = json.loads(line)
                reported_error = "error" in result
                yield result

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()

    def _read(self) -> None:
        for line in self.process.stdout or ():
            self._lines.put(line.strip())
        self._lines.put(None)
