"""What one feature costs beside the plain case, through HTTP. The two take turns; medians are reported.

python -m benchmarks.ratios modes         beam width 4 and a JSON grammar, against greedy
python -m benchmarks.ratios ranks         2 ranks of 1 thread, against 1 rank of 2 threads
python -m benchmarks.ratios memory        peak resident memory of each rank, in groups of 1 to 3
python -m benchmarks.ratios speculation   --speculate against none, on copying, editing and free writing
python -m benchmarks.ratios int8          --quantize int8 against bf16: perplexity, and one stream's speed
"""

import argparse
import inspect
import json
import math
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

from benchmarks.engine import prose_for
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
    assert reply["usage"]["completion_tokens"] == body["max_tokens"] * len(reply["choices"]), reply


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
        with serving(size, threads=2, speculate=0) as server:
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
    with (
        serving("360M", threads=2, speculate=0) as one,
        serving("360M", tensor_parallel=2, threads=1, speculate=0) as two,
    ):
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


def speculation() -> dict[str, Any]:
    function = inspect.getsource(median_seconds)
    passage = (
        "The lighthouse keeper rose before dawn and climbed the hundred steps to the lamp. He trimmed the "
        "wick, polished the brass, and wrote the weather in his log. Ships passed far out at sea, and none "
        "of their crews ever learned his name. In winter the supply boat came only once a month, bringing "
        "flour, oil and letters from his sister, who kept a bakery in the town. He read each letter twice, "
        "put it in a tin box, and then went out to mend the rail that the storms had broken."
    )
    sampled = {"temperature": 0.8, "seed": 1}
    tasks: dict[str, tuple[str, dict[str, Any]]] = {
        "copy": (f"Repeat this text exactly:\n\n{passage}", {}),
        "edit": (
            f"Rename `rounds` to `turns`. Reply with the whole function.\n\n```python\n{function}```",
            {},
        ),
        "explain": ("Explain how a rainbow forms.", {}),
        "story, sampled": ("Write a story about a fox.", sampled),
    }

    def run(server: Server, task: str, options: dict[str, Any]) -> None:
        body = {"messages": [{"role": "user", "content": task}], "max_tokens": 128, "temperature": 0}
        replies.add(str(server.client.generate(**body | options)["choices"]))

    report = {}
    with serving("360M", threads=2, speculate=0) as plain, serving("360M", threads=2) as speculating:
        for name, task in tasks.items():
            replies: set[str] = set()
            cases = {"plain": partial(run, plain, *task), "speculating": partial(run, speculating, *task)}
            seconds = median_seconds(cases, rounds=5)
            assert len(replies) == 1
            report[name] = round(seconds["plain"] / seconds["speculating"], 2)
    return report


def int8() -> dict[str, Any]:
    def perplexity(server: Server) -> float:
        prose = prose_for(server.model, seed=0)
        body = {"prompt": [prose.cut(512) for _ in range(8)], "max_tokens": 0, "echo": True, "logprobs": 0}
        choices = server.http.post("/v1/completions", json=body).json()["choices"]
        return math.exp(
            -statistics.fmean(p for one in choices for p in one["logprobs"]["token_logprobs"][1:])
        )

    def single(server: Server) -> None:
        complete(server, prose.cut(128), max_tokens=128, ignore_eos=True)

    report = {}
    for size in ("135M", "360M"):
        with (
            serving(size, threads=2, speculate=0) as bf16,
            serving(size, threads=2, speculate=0, quantize="int8") as rounded,
        ):
            prose = prose_for(bf16.model)
            seconds = median_seconds({"bf16": partial(single, bf16), "int8": partial(single, rounded)}, 3)
            report[size] = {
                "speed": round(seconds["bf16"] / seconds["int8"], 2),
                "perplexity": [round(perplexity(server), 3) for server in (bf16, rounded)],
            }
    return report


def main() -> None:
    cases = {"modes": modes, "ranks": ranks, "memory": memory, "speculation": speculation, "int8": int8}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=cases)
    print(json.dumps(cases[parser.parse_args().case]()))


if __name__ == "__main__":
    main()
