"""Kills a process every 10 s under clients that drop at random, and checks every byte.

python -m benchmarks.soak [--minutes 10] [--model NAME]
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from tests.support.checkpoints import SMOL
from tests.support.processes import Server

CLIENTS = 32
KILL_SECONDS = 10
ROLES = ["worker", "broker", "detokenizer", "gateway", "tokenizer", "redis"]


class Soak:
    def __init__(self, server: Server, session: aiohttp.ClientSession) -> None:
        self.server, self.session, self.rng = server, session, random.Random(0)
        self.bodies = [
            {"prompt": f"Story {seed}:", "seed": seed, "max_tokens": 16 + seed % 32, "logprobs": 0}
            | {"ignore_eos": True, "stream": True}
            for seed in range(64)
        ]
        self.counts: Counter[str] = Counter()
        # The start and end of each wait between two tokens of one stream.
        self.waits: list[tuple[float, float]] = []
        self.kills: list[tuple[str, float]] = []
        self.memory: list[int] = []

    async def follow(self, body: dict[str, Any], drop_chance: float) -> list[Any]:
        headers = {"idempotency-key": f"{self.rng.getrandbits(64):x}"}
        received: list[Any] = []
        last: float | None = None
        for _ in range(2000):
            with suppress(aiohttp.ClientError):
                async with self.session.post("/v1/completions", json=body, headers=headers) as response:
                    if response.status not in (200, 503):
                        return [await response.text()]
                    event_id = ""
                    async for line in response.content:
                        if line.startswith(b"id: "):
                            event_id = line[4:].decode().strip()
                        if not line.startswith(b"data: ") or not event_id:
                            continue
                        if line == b"data: [DONE]\n" or "error" in (chunk := json.loads(line[6:])):
                            return received
                        received.append((event_id.partition(":")[2], chunk["choices"]))
                        headers["last-event-id"], event_id, now = event_id, "", time.monotonic()
                        if last and now - last > 0.05:
                            self.waits.append((last, now))
                        last = now
                        if self.rng.random() < drop_chance:
                            self.counts["drops"] += 1
                            response.close()
                            await asyncio.sleep(self.rng.random())
                            last = None
                            break
            await asyncio.sleep(0.05)
        return ["never ended"]

    async def client(self, expected: list[list[Any]], end: float) -> None:
        while time.monotonic() < end:
            index = self.rng.randrange(len(self.bodies))
            received = await self.follow(self.bodies[index], drop_chance=0.02)
            self.counts["streams"] += 1
            self.counts["tokens"] += len(received)
            self.counts["wrong"] += received != expected[index]

    def kill_in_turn(self, end: float) -> None:
        due = time.monotonic()
        for role in cycle(ROLES):
            due += KILL_SECONDS
            if due > end:
                return
            time.sleep(max(0, due - time.monotonic()))
            self.server.wait_until_whole()
            with suppress(psutil.NoSuchProcess):
                self.memory.append(sum(child.memory_info().rss for child in self.server.children()))
            pid = self.server.pid(role)
            self.kills.append((role, time.monotonic()))
            self.server.signal(pid)

    def report(self) -> dict[str, Any]:
        stalls = defaultdict(list)
        for role, at in self.kills:
            after = [end - start for start, end in self.waits if at < end and start < at + KILL_SECONDS / 2]
            stalls[role].append(max(after, default=0))
        third = len(self.memory) // 3 or 1
        return {
            **self.counts,
            "kills": len(self.kills),
            "longest_stall_s": {
                role: {"median": round(statistics.median(seen), 2), "worst": round(max(seen), 2)}
                for role, seen in stalls.items()
            },
            "resident_mb_by_third": [
                round(statistics.median(self.memory[start : start + third]) / 1e6)
                for start in range(0, len(self.memory) - third + 1, third)
            ],
        }


async def run(server: Server, minutes: float) -> dict[str, Any]:
    async with aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as session:
        soak = Soak(server, session)
        expected = await asyncio.gather(*(soak.follow(body, drop_chance=0) for body in soak.bodies))
        assert [len(tokens) for tokens in expected] == [body["max_tokens"] for body in soak.bodies]
        end = time.monotonic() + 60 * minutes
        clients = [soak.client(expected, end) for _ in range(CLIENTS)]
        await asyncio.gather(asyncio.to_thread(soak.kill_in_turn, end), *clients)
        return soak.report()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--model", default=SMOL)
    flags = parser.parse_args()
    # A bounded cache and a short retention, so that memory has a level to settle at.
    settings = {"model": flags.model, "workers": 2, "kv_cache_tokens": 4096, "retention": 60}
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(Path(folder), spare_worker=True, **settings) as server,
    ):
        report = asyncio.run(run(server, flags.minutes))
    print(json.dumps(report, indent=2))
    sys.exit(bool(report["wrong"]))


if __name__ == "__main__":
    main()
