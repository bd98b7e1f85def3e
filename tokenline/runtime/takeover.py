"""What a launcher tells a worker's process: in a flag, or for a spare, in one line on its standard input."""

import argparse
import json
import os
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from subprocess import Popen
from typing import NamedTuple

from tokenline.errors import NotEnoughMemory, StartupError
from tokenline.protocol.models import Launch, ModelSource

SPARE_FLAG = "--spare"
_TAKEOVER_FLAG = "--takeover"


@dataclass(frozen=True)
class Takeover:
    """All in which one of a launcher's workers differs from another."""

    launch: Launch
    gpu: int = 0
    alive_file: str | None = None
    ready_file: str | None = None
    # Where it says why it cannot start.
    error_file: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Takeover":
        fields = json.loads(text)
        model = fields["launch"]["model"]
        launch = Launch(**fields["launch"] | {"model": model and ModelSource(**model)})
        return cls(**fields | {"launch": launch})

    def as_flag(self) -> str:
        return f"{_TAKEOVER_FLAG}={json.dumps(asdict(self))}"

    def send_to(self, spare: "Popen[bytes]") -> None:
        assert spare.stdin
        # A spare that has just died is noticed as any dead process is.
        with suppress(BrokenPipeError), spare.stdin:
            spare.stdin.write(json.dumps(asdict(self)).encode() + b"\n")


class StartupFailure(NamedTuple):
    message: str
    is_out_of_memory: bool = False

    @classmethod
    def take_from(cls, path: Path) -> "StartupFailure | None":
        try:
            return cls(*json.loads(path.read_bytes()))
        except (OSError, ValueError):
            return None
        finally:
            path.unlink(missing_ok=True)


def report_failure(takeover: Takeover | None, error: Exception) -> None:
    if takeover and takeover.error_file:
        message = str(error) if isinstance(error, StartupError) else f"{type(error).__name__}: {error}"
        with suppress(OSError), open(takeover.error_file, "x") as file:
            json.dump(StartupFailure(message[:2000], isinstance(error, NotEnoughMemory)), file)


def add_takeover_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(SPARE_FLAG, action="store_true", help=argparse.SUPPRESS)
    parser.add_argument(_TAKEOVER_FLAG, type=Takeover.parse, help=argparse.SUPPRESS)


def wait_for_takeover() -> Takeover:
    if not (line := sys.stdin.readline()):
        os._exit(0)
    return Takeover.parse(line)
