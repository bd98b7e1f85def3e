"""How a spare process is told to take a dead worker's place: one line on its standard input."""

import json
import os
import sys
from contextlib import suppress
from subprocess import Popen
from typing import NamedTuple

SPARE_FLAG = "--spare"


class Takeover(NamedTuple):
    """The flags in which one worker differs from another."""

    gpu: int
    alive_file: str | None = None
    ready_file: str | None = None

    def send_to(self, spare: "Popen[bytes]") -> None:
        assert spare.stdin
        # A spare that has just died is noticed as any dead process is.
        with suppress(BrokenPipeError), spare.stdin:
            spare.stdin.write(json.dumps(self).encode() + b"\n")


def wait_for_takeover() -> Takeover:
    if not (line := sys.stdin.readline()):
        os._exit(0)
    return Takeover(*json.loads(line))
