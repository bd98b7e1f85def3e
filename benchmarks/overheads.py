"""What the server costs apart from the model's arithmetic.

python -m benchmarks.overheads null        tokens a second through every stage, with an instant model
python -m benchmarks.overheads rest        time to ready, idle CPU, and memory after a load
python -m benchmarks.overheads scheduler   the cost of a step, with the usual queue and with 10 times that
"""

import argparse
import asyncio
import json
import os
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import psutil

from benchmarks.null_worker import NullExecutor
from benchmarks.ratios import serving
from gpu_workers.engine.engine import Engine
from gpu_workers.engine.scheduler import SchedulerConfig
from tests.support.processes import RedisServer, Stages, free_port, tokenline
from tokenline.protocol.request import Job, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


async def stream_many(port: int, clients: int, requests: int, tokens: int) -> None:
    """Counts events without parsing them, to leave the cores to the server."""
    body = json.dumps({"prompt": "Once upon a time", "max_tokens": tokens, "stream": True})
    head = f"POST /v1/completions HTTP/1.1\r\nhost: x\r\nconnection: close\r\ncontent-length: {len(body)}"

    async def client() -> None:
        for _ in range(requests):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            with closing(writer):
                writer.write(f"{head}\r\n\r\n{body}".encode())
                assert (await reader.read()).count(b'"text_completion"') == tokens

    await asyncio.gather(*(client() for _ in range(clients)))


def null() -> dict[str, Any]:
    port, clients, requests, tokens = free_port(), 256, 2, 512
    with tempfile.TemporaryDirectory() as name, RedisServer(Path(name), durable=True) as redis:
        settings = {"model": MODEL, "redis_url": redis.url, "broker_address": f"ipc://{name}/broker"}
        # The cache is never touched, and a GPU would take whole prompts in a step.
        settings |= {"port": port, "grpc_port": 0, "kv_cache_tokens": 200_000, "max_prefill_tokens": 512}
        with Stages(Path(name), **settings) as stages:
            for module in ("broker", "tokenizer_workers", "detokenizer", "gateway", "benchmarks.null_worker"):
                stages.start(module, cwd=Path(__file__).parents[1])
            stages.wait_until_ready()
            pids = {module: process.pid for module, process in stages.processes.items()}
            pids |= {"redis": redis.process.pid, "client": os.getpid()}
            processes = {module: psutil.Process(pid) for module, pid in pids.items()}
            before, rates = {module: cpu_seconds(process) for module, process in processes.items()}, []
            for _ in range(3):
                start = time.perf_counter()
                asyncio.run(stream_many(port, clients, requests, tokens))
                rates.append(round(clients * requests * tokens / (time.perf_counter() - start)))
            each = 1e6 / (3 * clients * requests * tokens)
            spent = {name: round((cpu_seconds(p) - before[name]) * each, 1) for name, p in processes.items()}
    return {"tokens_per_s": statistics.median(rates), "runs": rates, "cpu_microseconds_per_token": spent}


def rest() -> dict[str, Any]:
    report, threads = {}, psutil.cpu_count()
    for size in ("135M", "360M", "1.7B"):
        start = time.perf_counter()
        with serving(size, threads=threads, grpc_port=free_port()) as server:
            ready = time.perf_counter() - start
            tokenline("bench", "--url", server.url, "--runs=1", "single", timeout=600, check=True)
            processes = [psutil.Process(server.process.pid), *server.children()]
            before = sum(map(cpu_seconds, processes))
            time.sleep(15)
            idle = (sum(map(cpu_seconds, processes)) - before) / 15
            resident = sum(process.memory_info().rss for process in processes)
            beyond = resident - server.stages("worker")[0]["weight_bytes"]
        report[size] = {
            "ready_s": round(ready, 1),
            "idle_percent_of_one_core": round(100 * idle, 1),
            "resident_mb_beyond_weights": beyond // 10**6,
        }
    return report


def scheduler() -> dict[str, Any]:
    def microseconds(queue: int) -> float:
        model = NullExecutor()
        config = SchedulerConfig(
            num_blocks=4096, max_model_len=2048, max_num_batched_tokens=512, max_num_seqs=64
        )
        engine = Engine(config, lambda _, inputs: model.sample(inputs), None)
        times = []
        for index in range(3000):
            while engine.scheduler.num_waiting < queue:
                number = engine.scheduler.num_waiting + index * 100_000
                prompt = (number % 40000, number // 40000, *range(62))
                engine.add(str(number), Job((prompt,), (64 + number % 128,), SamplingParams(temperature=0)))
            start = time.perf_counter()
            engine.step()
            times.append(time.perf_counter() - start)
        return round(1e6 * statistics.mean(times))

    return {f"step_microseconds_with_{queue}_waiting": microseconds(queue) for queue in (256, 2560, 25600)}


def main() -> None:
    cases = {"null": null, "rest": rest, "scheduler": scheduler}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=cases)
    json.dump(cases[parser.parse_args().case](), sys.stdout, indent=2)


if __name__ == "__main__":
    main()
