"""The memory and CPU time that the server's processes take during one case."""

import asyncio
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import redis.asyncio

from benchmarks.limits.server import LimitsServer

_SAMPLE_SECONDS = 0.05


@dataclass
class Usage:
    # Bytes by role, without Redis, which has a budget instead. A stage's helper processes count as its own.
    growth: dict[str, int] = field(default_factory=dict)
    # The same since the server started, as one case may use memory that another has left behind.
    total_growth: dict[str, int] = field(default_factory=dict)
    cpu_seconds: dict[str, float] = field(default_factory=dict)
    restarted: list[str] = field(default_factory=list)
    # Redis's `used_memory`.
    redis_before: int = 0
    redis_peak: int = 0


class UsageMeter:
    def __init__(self, server: LimitsServer, store: redis.asyncio.Redis) -> None:
        self._server = server
        self._redis = store
        self._processes = server.processes()
        self._stages = {role: process for role, process in self._processes.items() if role != "redis"}
        self._reset_peaks()
        self._bytes_when_fresh = self._peak_bytes()

    async def start(self) -> None:
        self._reset_peaks()
        self._bytes_before = self._peak_bytes()
        self._cpu_before = self._cpu_seconds()
        memory = await self._redis.info("memory")
        self._redis_record = memory["used_memory_peak"]
        self.usage = Usage(redis_before=memory["used_memory"], redis_peak=memory["used_memory"])

    async def until_a_stage_grows_by(self, max_bytes: int) -> str:
        while True:
            await asyncio.sleep(_SAMPLE_SECONDS)
            self._sample_stages()
            for role, growth in self.usage.total_growth.items():
                if growth > max_bytes:
                    return f"the {role} grew by {growth / 1e6:.0f} MB"

    async def until_redis_holds(self, max_bytes: int) -> str:
        while self.usage.redis_peak <= max_bytes:
            await asyncio.sleep(_SAMPLE_SECONDS)
            await self._sample_redis()
        return f"Redis grew to {self.usage.redis_peak / 1e6:.0f} MB"

    async def finish(self) -> Usage:
        self._sample_stages()
        for role, seconds in self._cpu_seconds().items():
            self.usage.cpu_seconds[role] = seconds - self._cpu_before.get(role, 0)
        now_running = self._server.processes()
        self.usage.restarted = [role for role, old in self._processes.items() if now_running.get(role) != old]
        # It may be stuck in a script.
        with suppress(TimeoutError):
            await asyncio.wait_for(self._sample_redis(), 5)
        return self.usage

    def _sample_stages(self) -> None:
        usage = self.usage
        for role, peak in self._peak_bytes().items():
            usage.growth[role] = max(usage.growth.get(role, 0), peak - self._bytes_before.get(role, 0))
            usage.total_growth[role] = max(
                usage.total_growth.get(role, 0), peak - self._bytes_when_fresh[role]
            )

    async def _sample_redis(self) -> None:
        with suppress(redis.RedisError):
            memory = await self._redis.info("memory")
            # Redis's own peak misses nothing between samples, but cannot be reset.
            is_new_record = memory["used_memory_peak"] > self._redis_record
            peak = memory["used_memory_peak" if is_new_record else "used_memory"]
            self.usage.redis_peak = max(self.usage.redis_peak, peak)

    def _reset_peaks(self) -> None:
        for process in self._stages.values():
            with suppress(OSError):
                Path(f"/proc/{process.pid}/clear_refs").write_text("5")

    def _peak_bytes(self) -> dict[str, int]:
        """The kernel's high-water mark of RSS, which also misses nothing."""
        peaks = {}
        for role, process in self._stages.items():
            with suppress(OSError, psutil.NoSuchProcess):
                if match := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                    # Not their RSS: a forked helper shares most of that with its stage.
                    helper_bytes = sum(helper.memory_full_info().uss for helper in _helpers(process))
                    peaks[role] = 1024 * int(match[1]) + helper_bytes
        return peaks

    def _cpu_seconds(self) -> dict[str, float]:
        seconds = {}
        for role, process in self._processes.items():
            with suppress(OSError, psutil.NoSuchProcess):
                # The third and fourth times are those of helpers that have ended.
                seconds[role] = sum(sum(member.cpu_times()[:4]) for member in [process, *_helpers(process)])
        return seconds


def _helpers(process: psutil.Process) -> list[psutil.Process]:
    """Its descendants. psutil's `children` reads every process of the machine, which is too slow here."""
    helpers = []
    for path in Path(f"/proc/{process.pid}/task").glob("*/children"):
        for pid in path.read_text().split():
            child = psutil.Process(int(pid))
            helpers += [child, *_helpers(child)]
    return helpers
