"""Kills a process every 10 s under clients that drop at random, and checks every byte.

python -m benchmarks.soak [--minutes 10] [--model NAME] [--swap-weights]

With --swap-weights, the model's files are overwritten and put again every 30 s, and each reply must equal
the solo reply of the version that it names.
"""

import argparse
import asyncio
import json
import random
import shutil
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
import safetensors.torch

from tests.support.checkpoints import SMOL
from tests.support.model_servers import ADMIN_KEY
from tests.support.processes import Server
from tests.support.waiting import wait_until
from tokenline import Client
from tokenline.runtime.model_files import ModelFiles

CLIENTS = 32
KILL_SECONDS = 10
SWAP_SECONDS = 30
NUM_VERSIONS = 3
ROLES = ["worker", "broker", "detokenizer", "gateway", "tokenizer", "redis"]


class Soak:
    def __init__(self, server: Server, session: aiohttp.ClientSession, original: Path | None) -> None:
        """`original` has the weights to make versions of, if they are to be swapped."""
        self.original = original
        self.streams_by_version: Counter[str] = Counter()
        self.server, self.session, self.rng = server, session, random.Random(0)
        self.bodies = [
            {"prompt": f"Story {seed}:", "seed": seed, "max_tokens": 16 + seed % 32, "logprobs": 0}
            | {"ignore_eos": True, "stream": True}
            for seed in range(32)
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
                        received.append(
                            (event_id.partition(":")[2], chunk["choices"], chunk.get("system_fingerprint"))
                        )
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

    async def client(self, expected: dict[str, list[list[Any]]], end: float) -> None:
        while time.monotonic() < end:
            index = self.rng.randrange(len(self.bodies))
            received = await self.follow(self.bodies[index], drop_chance=0.02)
            self.counts["streams"] += 1
            self.counts["tokens"] += len(received)
            fingerprint = received[0][-1] if received else ""
            self.counts["wrong"] += fingerprint not in expected or received != expected[fingerprint][index]
            self.streams_by_version[fingerprint] += 1

    def swap_to(self, number: int) -> None:
        """Each version has another scale in its final norm."""
        path = Path(self.server.model) / "model.safetensors"
        tensors = safetensors.torch.load_file(self.original)
        tensors["model.norm.weight"] *= 1 + number / 16
        safetensors.torch.save_file(tensors, path, {"format": "pt"})
        Client(self.server.url, api_key=ADMIN_KEY).put_model("soak", self.server.model)

    def swap_in_turn(self, end: float) -> None:
        due = time.monotonic()
        while (due := due + SWAP_SECONDS) < end:
            time.sleep(max(0, due - time.monotonic()))
            self.swap_to(self.counts["swaps"] % NUM_VERSIONS)
            self.counts["swaps"] += 1

    def wait_for_every_role(self) -> None:
        def are_up() -> bool:
            status, alive = self.server.client.status(), {child.pid for child in self.server.children()}
            return status["ready"] and all(stage["pid"] in alive for stage in status["stages"])

        wait_until(are_up, 120)

    def kill_in_turn(self, end: float) -> None:
        due = time.monotonic()
        for role in cycle(ROLES):
            due += KILL_SECONDS
            if due > end:
                return
            time.sleep(max(0, due - time.monotonic()))
            self.wait_for_every_role()
            with suppress(psutil.NoSuchProcess):
                self.memory.append(sum(child.memory_info().rss for child in self.server.children()))
            pid = self.server.pid(role)
            self.kills.append((role, time.monotonic()))
            # The worker of an old version may have just been stopped.
            with suppress(ValueError, psutil.NoSuchProcess):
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
            "streams_by_version": self.streams_by_version,
            "longest_stall_s": {
                role: {"median": round(statistics.median(seen), 2), "worst": round(max(seen), 2)}
                for role, seen in stalls.items()
            },
            "resident_mb_by_third": [
                round(statistics.median(self.memory[start : start + third]) / 1e6)
                for start in range(0, len(self.memory) - third + 1, third)
            ],
        }


async def run(server: Server, minutes: float, original: Path | None) -> dict[str, Any]:
    async with aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as session:
        soak, expected = Soak(server, session, original), {}
        for number in range(NUM_VERSIONS if original else 1):
            if original:
                await asyncio.to_thread(soak.swap_to, number)
            solo = [await soak.follow(body, drop_chance=0) for body in soak.bodies]
            assert [len(tokens) for tokens in solo] == [body["max_tokens"] for body in soak.bodies]
            expected[solo[0][0][-1]] = solo
        end = time.monotonic() + 60 * minutes
        clients = [soak.client(expected, end) for _ in range(CLIENTS)]
        faults = [soak.kill_in_turn, soak.swap_in_turn] if original else [soak.kill_in_turn]
        await asyncio.gather(*(asyncio.to_thread(fault, end) for fault in faults), *clients)
        return soak.report()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--swap-weights", action="store_true")
    flags = parser.parse_args()
    # A bounded cache and a short retention, so that memory has a level to settle at.
    settings = {"model": flags.model, "workers": 2, "kv_cache_tokens": 4096, "retention": 60}
    with tempfile.TemporaryDirectory() as folder:
        original = None
        if flags.swap_weights:
            (original,) = ModelFiles(flags.model).weights()
            copy = shutil.copytree(original.parent, Path(folder) / "model")
            settings |= {"model": copy, "served_model_name": "soak", "admin_key": ADMIN_KEY}
            settings["weight_store_dir"] = Path(folder) / "store"
        with Server(Path(folder), spare_worker=True, **settings) as server:
            report = asyncio.run(run(server, flags.minutes, original))
    print(json.dumps(report, indent=2))
    sys.exit(bool(report["wrong"]))


if __name__ == "__main__":
    main()
