"""What one feature costs beside the plain case, through HTTP. The two take turns; medians are reported.

python -m benchmarks.ratios modes     beam width 4 and a JSON grammar, against greedy
python -m benchmarks.ratios ranks     2 ranks of 1 thread, against 1 rank of 2 threads
python -m benchmarks.ratios memory    peak resident memory of each rank, in groups of 1 to 3
"""

import argparse
import json
import random
import re
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from tests.support.processes import Server

TOKENS = 96
PEOPLE = {
    "type": "array",
    "minItems": 50,
    "items": {
        "type": "object",
        "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "hobby": {"type": "string"}},
        "required": ["name", "age", "hobby"],
        "additionalProperties": False,
    },
}


@contextmanager
def serving(size: str, **settings: Any) -> Iterator[Server]:
    model = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder), model=model, **settings) as server:
        yield server


def complete(server: Server, prompt: Any, **options: Any) -> None:
    body = {"prompt": prompt, "max_tokens": TOKENS, "temperature": 0, **options}
    reply = server.http.post("/v1/completions", json=body).json()
    assert reply["usage"]["completion_tokens"] == TOKENS * len(reply["choices"]), reply


def median_seconds(cases: dict[str, Callable[[], None]], rounds: int) -> dict[str, float]:
    seconds = defaultdict(list)
    for _ in range(rounds):
        for name, case in cases.items():
            start = time.perf_counter()
            case()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(seen) for name, seen in seconds.items()}


def modes() -> dict[str, Any]:
    report = {}
    for size in ("135M", "360M"):
        with serving(size, threads=2) as server:
            run = partial(complete, server, "Here is a list of fifty people, as JSON:")
            cases: dict[str, Callable[[], None]] = {
                "greedy": partial(run, ignore_eos=True),
                "beams": partial(run, ignore_eos=True, beam_width=4),
                "grammar": partial(run, guided_json=PEOPLE),
            }
            seconds = median_seconds(cases, rounds=5)
        report[size] = {name: round(value / seconds["greedy"], 2) for name, value in seconds.items()}
    return report


def ranks() -> dict[str, Any]:
    def run(server: Server, prompts: int) -> None:
        complete(server, [random.choices(range(100, 40000), k=64) for _ in range(prompts)], ignore_eos=True)

    report = {}
    with serving("360M", threads=2) as one, serving("360M", tensor_parallel=2, threads=1) as two:
        for prompts in (1, 8):
            seconds = median_seconds(
                {"one": partial(run, one, prompts), "two": partial(run, two, prompts)}, 3
            )
            report[f"speed_at_batch_{prompts}"] = round(seconds["one"] / seconds["two"], 2)
    return report


def memory() -> dict[str, Any]:
    def peak_mb(pid: int) -> int:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024 // 10**6

    report = {}
    for size in (1, 2, 3):
        with serving("1.7B", tensor_parallel=size) as server:
            server.client.generate(prompt="Hello", max_tokens=4)
            report[f"{size} ranks"] = [
                {"weights_mb": rank["weight_bytes"] // 10**6, "peak_mb": peak_mb(rank["pid"])}
                for rank in server.stages("worker")
            ]
    return report


def main() -> None:
    cases = {"modes": modes, "ranks": ranks, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=cases)
    print(json.dumps(cases[parser.parse_args().case]()))


if __name__ == "__main__":
    main()
