"""Freezes one rank in mid-stream, and times the stream's longest wait, which includes the restart.

python -m benchmarks.frozen [--runs 3] [--model NAME]
"""

import argparse
import json
import os
import signal
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

from tests.support.checkpoints import SMOL
from tests.support.processes import Server

BODY = {"prompt": "Once upon a time", "seed": 0, "max_tokens": 200, "ignore_eos": True, "logprobs": True}
FREEZE_AFTER_EVENTS = 20


def stream_through_freeze(server: Server, rank: int) -> tuple[list[Any], float]:
    """The stream's events, and its longest wait for one."""
    server.wait_until_whole()
    server.spare()
    pid = server.pid("worker", rank)
    events, arrivals = [], []
    for event in server.client.stream(**BODY):
        events.append(event)
        arrivals.append(time.monotonic())
        if len(events) == FREEZE_AFTER_EVENTS:
            server.signal(pid, signal.SIGSTOP)
    return events, max(later - earlier for earlier, later in pairwise(arrivals))


def measure(server: Server, rank: int, runs: int) -> dict[str, Any]:
    unbroken = list(server.client.stream(**BODY))
    results = [stream_through_freeze(server, rank) for _ in range(runs)]
    stalls = [stall for _, stall in results]
    return {
        "longest_stall_s": {"median": round(statistics.median(stalls), 2), "worst": round(max(stalls), 2)},
        # The first event has the time at which the request was accepted.
        "wrong": sum(events[1:] != unbroken[1:] for events, _ in results),
        "load_average": round(os.getloadavg()[0], 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--model", default=SMOL)
    flags = parser.parse_args()
    report = {}
    for num_ranks in (1, 2):
        settings = {"model": flags.model, "tensor_parallel": num_ranks, "spare_worker": True}
        with tempfile.TemporaryDirectory() as folder, Server(Path(folder), **settings) as server:
            for rank in range(num_ranks):
                report[f"rank {rank} of {num_ranks}"] = measure(server, rank, flags.runs)
    print(json.dumps(report, indent=2))
    sys.exit(any(case["wrong"] for case in report.values()))


if __name__ == "__main__":
    main()
