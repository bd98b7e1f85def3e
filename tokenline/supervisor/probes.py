"""How the supervisor learns that a child is alive, and that it has started up."""

from contextlib import suppress
from pathlib import Path
from typing import Protocol

from tokenline.runtime.liveness import read_process_state
from tokenline.supervisor.private_redis import answers_ping


class Probes(Protocol):
    def reset(self) -> None:
        """Forgets what an earlier process showed."""

    def is_alive(self, pid: int) -> bool:
        """Whether it has given a sign of life since the last call."""

    def is_ready(self) -> bool: ...


class StageProbes:
    """Reads the two files that a stage touches."""

    def __init__(self, folder: Path, name: str) -> None:
        self.alive_file = folder / f"{name}.alive"
        self.ready_file = folder / f"{name}.ready"
        self.flags = ["--alive-file", str(self.alive_file), "--ready-file", str(self.ready_file)]

    def reset(self) -> None:
        self.ready_file.unlink(missing_ok=True)

    def is_alive(self, pid: int) -> bool:
        with suppress(FileNotFoundError):
            self.alive_file.unlink()
            return True
        return False

    def is_ready(self) -> bool:
        return self.ready_file.exists()


class RedisProbes:
    """Redis answers nobody during a long command, so running at all counts as life."""

    def __init__(self, socket_path: Path) -> None:
        self._socket_path = socket_path
        self._cpu_nanoseconds: int | None = None

    def reset(self) -> None:
        self._cpu_nanoseconds = None

    def is_alive(self, pid: int) -> bool:
        if state := read_process_state(pid):
            has_run = state.cpu_nanoseconds != self._cpu_nanoseconds
            self._cpu_nanoseconds = state.cpu_nanoseconds
            if has_run or state.waits_for_core_or_disk:
                return True
        return answers_ping(self._socket_path)

    def is_ready(self) -> bool:
        return answers_ping(self._socket_path)
