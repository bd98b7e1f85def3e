"""The pipeline under many requests, on a tiny random model so that the engine is not the limit.

python -m benchmarks.scale streams    1,500 streams at once, with /health timed throughout
python -m benchmarks.scale inbox      100,000 inbox entries beside one long stream
"""

import argparse
import asyncio
import gc
import json
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from tests.support.checkpoints import chat_model
from tests.support.processes import Server

STREAMS, STREAM_TOKENS = 1500, 100
ENTRIES = 100_000


async def open_streams(url: str) -> tuple[int, int]:
    """How many completed, and the most that were open at once."""
    now_open = most_open = 0

    async def stream(session: aiohttp.ClientSession) -> bool:
        nonlocal now_open, most_open
        body = {"prompt": "Hi", "max_tokens": STREAM_TOKENS, "ignore_eos": True, "stream": True}
        async with session.post("/v1/completions", json=body) as response:
            now_open += 1
            most_open = max(most_open, now_open)
            content = await response.read()
            now_open -= 1
        return content.count(b"data: ") == STREAM_TOKENS + 1 and content.endswith(b"[DONE]\n\n")

    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        return sum(await asyncio.gather(*(stream(session) for _ in range(STREAMS)))), most_open


def load(url: str) -> tuple[int, int]:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    return asyncio.run(open_streams(url))


def streams(server: Server) -> dict[str, Any]:
    delays = []
    # In another process, so that the load's own work is not counted against /health.
    gc.freeze()
    with ProcessPoolExecutor(1) as pool:
        running = pool.submit(load, server.url)
        while not running.done():
            start = time.monotonic()
            # A new connection each time, as a load balancer would make.
            server.http.get("/health", headers={"connection": "close"}).raise_for_status()
            delays.append(time.monotonic() - start)
            time.sleep(0.02)
    completed, most_open = running.result()
    return {"completed": completed, "most_open": most_open, "slowest_health_ms": round(1000 * max(delays))}


def inbox(server: Server) -> dict[str, Any]:
    stages = [psutil.Process(stage["pid"]) for stage in server.stages()]
    long = {"prompt": "Hi", "seed": 0, "max_tokens": 3000, "ignore_eos": True, "background": True}
    unbroken = server.client.generate(**long)["choices"]
    long_id = server.client.submit(**long)
    server.redis.xgroup_create("tokenline:finished", "scale", "$", mkstream=True)
    start = time.monotonic()
    with server.redis.pipeline(transaction=False) as pipeline:
        for index in range(ENTRIES):
            body = json.dumps({"prompt": f"Entry {index}", "max_tokens": 2, "temperature": 0})
            pipeline.xadd("tokenline:requests", {"id": f"entry-{index}", "request": body})
        pipeline.execute()
    completed: list[str] = []
    memory: list[int] = []
    while len(completed) < ENTRIES:
        time.sleep(0.2)
        ((_, entries),) = server.redis.xreadgroup("scale", "one", {"tokenline:finished": ">"}, block=60_000)
        completed += [e["id"] for _, e in entries if e["state"] == "completed" and e["id"] != long_id]
        if len(completed) >= (len(memory) + 1) * ENTRIES // 5:
            memory.append(round(sum(stage.memory_info().rss for stage in stages) / 1e6))
    seconds = time.monotonic() - start
    list(server.client.events(long_id))
    return {
        "completed": len(completed),
        "distinct": len(set(completed)),
        "requests_per_s": round(ENTRIES / seconds),
        "resident_mb_by_fifth": memory,
        "long_stream_intact": server.client.get(long_id)["choices"] == unbroken,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=["streams", "inbox"])
    case = {"streams": streams, "inbox": inbox}[parser.parse_args().case]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with Server(folder, model=chat_model(folder / "model"), kv_cache_tokens=32768) as server:
            report = case(server)
    print(json.dumps(report))


if __name__ == "__main__":
    main()
