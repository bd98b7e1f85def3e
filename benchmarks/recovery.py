"""What a worker's death and a second start cost, and what keeping weights and blocks costs meanwhile.

python -m benchmarks.recovery stall [--runs 3] [--model NAME] [--set workers=2 ...]
python -m benchmarks.recovery start [--model NAME]
python -m benchmarks.recovery steady [--runs 3] [--model NAME] [--workloads single,crowd]
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil

from benchmarks.engine import prose_for
from gpu_workers.engine.engine import Engine
from gpu_workers.loading import load_model
from gpu_workers.weights.store import WeightStore
from tests.support.processes import Server
from tests.support.waiting import wait_until
from tokenline.bench.workloads import WARM_UP, WORKLOADS, Prose, Workload
from tokenline.protocol.request import Job, SamplingParams
from tokenline.runtime.cores import usable_cores
from tokenline.runtime.kv_folders import KVFolders
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.settings import Settings

# Streams, and the tokens of each one's prompt.
STALL_CASES = {"1 x 3,000": (1, 3000), "16 x 1,000": (16, 1000)}
KILL_AFTER_EVENTS = 20
NOTHING_KEPT = {"weight_store": False, "keep_kv_cache": False, "spare_worker": False}


@contextmanager
def serving(model: str, **settings: Any) -> Iterator[Server]:
    num_ranks = int(settings.get("workers", 1)) * int(settings.get("tensor_parallel", 1))
    settings = {"threads": max(1, usable_cores() // num_ranks), "spare_worker": True, **settings}
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder), model=model, **settings) as server:
        wait_for_spare(server)
        yield server


def wait_for_spare(server: Server) -> None:
    if str(server.settings["spare_worker"]).lower() == "true":
        server.spare()


def stream_all(server: Server, prompts: list[list[int]], kill: bool) -> tuple[list[Any], float]:
    """Each stream's events, and the longest wait for one that ended after the kill."""
    # So that the first is still running when the last has been prefilled.
    max_tokens = 60 + 20 * len(prompts)
    arrivals: list[list[float]] = [[] for _ in prompts]

    def stream(index: int) -> list[Any]:
        body = {"seed": index, "max_tokens": max_tokens, "ignore_eos": True, "logprobs": True}
        events = []
        for event in server.client.stream(prompt=prompts[index], **body):
            arrivals[index].append(time.monotonic())
            events.append(event)
        # The first has the time of acceptance, and the last counts cached tokens.
        return events[1:-1]

    with ThreadPoolExecutor(len(prompts)) as pool:
        streams = [pool.submit(stream, index) for index in range(len(prompts))]
        killed_at = 0.0
        if kill:
            wait_until(lambda: min(map(len, arrivals)) > KILL_AFTER_EVENTS, 1800)
            pid = server.pid("worker")
            assert not any(one.done() for one in streams)
            killed_at = time.monotonic()
            server.signal(pid)
        replies = [one.result() for one in streams]
    gaps = [later - earlier for times in arrivals for earlier, later in pairwise(times) if later > killed_at]
    return replies, max(gaps)


def stall(flags: argparse.Namespace) -> dict[str, Any]:
    report, prose = {}, prose_for(flags.model)
    settings = dict(pair.split("=") for pair in flags.set)
    for name, (num_streams, prompt_tokens) in STALL_CASES.items():
        prompt_sets = [[prose.cut(prompt_tokens) for _ in range(num_streams)] for _ in range(flags.runs)]
        results = []
        with serving(flags.model, **settings) as server:
            for _ in range(flags.idle_tokens // 500):
                server.client.generate(prompt=random.choices(range(100, 40000), k=500), max_tokens=1)
            for prompts in prompt_sets:
                server.wait_until_whole()
                wait_for_spare(server)
                results.append(stream_all(server, prompts, kill=True))
        # Another server, which cannot answer from the blocks that were adopted.
        with serving(flags.model, **NOTHING_KEPT) as server:
            unbroken = [stream_all(server, prompts, kill=False)[0] for prompts in prompt_sets]
        stalls = [seconds for _, seconds in results]
        report[name] = {
            "longest_stall_s": {
                "median": round(statistics.median(stalls), 2),
                "worst": round(max(stalls), 2),
            },
            "wrong": sum(
                replies != expected for (replies, _), expected in zip(results, unbroken, strict=True)
            ),
        }
    return report


def start(flags: argparse.Namespace) -> dict[str, Any]:
    report = {}
    with tempfile.TemporaryDirectory() as store:
        cases = {
            "no store": {"weight_store": False},
            "first start": {},
            "second start": {},
            "two workers, no store": {"weight_store": False, "workers": 2},
            "two workers": {"workers": 2},
        }
        for name, settings in cases.items():
            started_at = time.monotonic()
            with serving(flags.model, weight_store_dir=store, spare_worker=False, **settings) as server:
                seconds = time.monotonic() - started_at
                workers = server.stages("worker")
                # Each page is divided among the processes that share it.
                resident = sum(psutil.Process(worker["pid"]).memory_full_info().pss for worker in workers)
            report[name] = {
                "ready_s": round(seconds, 1),
                "weights_mb": workers[0]["weight_bytes"] // 10**6,
                "workers_resident_mb": resident // 10**6,
            }
    return report


def steady(flags: argparse.Namespace) -> dict[str, Any]:
    """Speed with weights and blocks in files, as a ratio to that in private memory.

    Two engines take turns at the same steps, since a shared host's speed moves by more than the difference.
    """
    settings, prose = Settings(flags.model, speculate=0), prose_for(flags.model)
    files, kv_folders, report = ModelFiles.of(settings), KVFolders(settings), {}
    try:
        kept = load_model(files, settings, None, WeightStore(settings), kv_folders).make_engine()
        plain = load_model(files, settings).make_engine()
        seconds_in_turns([kept, plain], WARM_UP, prose)
        for name in flags.workloads.split(","):
            runs = [seconds_in_turns([kept, plain], WORKLOADS[name], prose) for _ in range(flags.runs)]
            ratios = [round(plain_seconds / kept_seconds, 3) for kept_seconds, plain_seconds in runs]
            report[name] = {"ratio": statistics.median(ratios), "rounds": ratios}
    finally:
        kv_folders.remove_claimed()
    return report


def seconds_in_turns(engines: list[Engine], workload: Workload, prose: Prose) -> list[float]:
    waiting, seconds, order = prose.prompts(workload), [0.0] * len(engines), list(range(len(engines)))
    while waiting or engines[0].attempts:
        while waiting and len(engines[0].attempts) < workload.clients:
            job = Job((tuple(waiting.pop()),), (workload.reply_tokens,), SamplingParams(temperature=0))
            for engine in engines:
                engine.add(str(len(waiting)), job)
        random.shuffle(order)
        for index in order:
            started_at = time.perf_counter()
            engines[index].step()
            seconds[index] += time.perf_counter() - started_at
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    benchmarks = {"stall": stall, "start": start, "steady": steady}
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--set", nargs="+", default=[], metavar="SETTING=VALUE", help="for `stall`")
    parser.add_argument("--idle-tokens", type=int, default=0, help="for `stall`: fill the prefix cache first")
    parser.add_argument("--workloads", default=",".join(WORKLOADS), help="for `steady`")
    flags = parser.parse_args()
    report = benchmarks[flags.benchmark](flags)
    print(json.dumps(report, indent=2))
    sys.exit(any(case.get("wrong") for case in report.values()))


if __name__ == "__main__":
    main()
