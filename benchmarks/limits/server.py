"""The server under test."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support.processes import Server, free_port
from tokenline.runtime.stage import STAGE_MODULES

BYSTANDER_KEY, LOAD_KEY, SECOND_KEY, THIRD_KEY = KEYS = ("bystander", "load", "second", "third")


@dataclass(frozen=True)
class Capacity:
    redis_memory: int
    max_queue: int
    max_key_requests: int


# Every result is kept, so the budget is for all the cases together.
USUAL = Capacity(redis_memory=2 << 30, max_queue=4096, max_key_requests=1024)
# For the cases that fill it.
SMALL = Capacity(redis_memory=32 << 20, max_queue=128, max_key_requests=64)


class LimitsServer(Server):
    def __init__(self, folder: Path, model: Path, capacity: Capacity) -> None:
        settings = {"api_key": ",".join(KEYS), "grpc_port": free_port(), "log_level": "warning"}
        settings |= {"kv_cache_tokens": 1 << 19, "pause_after": 2}
        super().__init__(folder, model=model, **settings, **vars(capacity))
        self.capacity = capacity

    def processes(self) -> dict[str, psutil.Process]:
        """By role, Redis too. One that is being restarted is left out."""
        role_by_module = {module: role for role, module in STAGE_MODULES.items()}
        found = {}
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.NoSuchProcess):
                roles = [role_by_module[word] for word in child.cmdline() if word in role_by_module]
                if roles or child.name().endswith("-server"):
                    found[roles[0] if roles else "redis"] = child
        return found

    def __exit__(self, *details: object) -> None:
        """Kills the stages, which may be too busy to stop."""
        children = self.children() if self.process.poll() is None else []
        self.process.terminate()
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        self.process.wait(60)
