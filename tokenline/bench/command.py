"""Runs the workloads that were asked for, and reports."""

import argparse
import json
import queue
import secrets
import sys
import threading
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from tokenizers import Tokenizer
from tqdm import tqdm

from tokenline.bench.endpoint import Endpoint, Timing
from tokenline.bench.figures import Figures, figures_of, medians, table
from tokenline.bench.workloads import WARM_UP, WORKLOADS, Prose, Workload
from tokenline.client.calls import default_url
from tokenline.errors import InvalidRequest, StartupError
from tokenline.runtime.model_files import ModelFiles


def run(flags: argparse.Namespace) -> int:
    if unknown_names := set(flags.workloads) - WORKLOADS.keys():
        name = min(unknown_names)
        raise InvalidRequest(f"There is no workload {name}. Choose from: {', '.join(WORKLOADS)}.")
    endpoint = Endpoint(flags.url or default_url(), flags.api_key)
    model = flags.model or endpoint.first_model()
    try:
        tokenizer = Tokenizer.from_file(str(ModelFiles(flags.tokenizer or model).folder / "tokenizer.json"))
    except StartupError as error:
        raise StartupError(f"{error} Name the model's hub name or folder with --tokenizer.") from error
    seed = secrets.randbits(32) if flags.seed is None else flags.seed
    prose = Prose(tokenizer, seed)
    options = {"model": model, "temperature": flags.temperature, "ignore_eos": True}
    if flags.temperature:
        options |= {"top_k": 40, "top_p": 0.95}

    def measure(workload: Workload, label: str) -> Figures:
        bodies = [
            options | {"prompt": tokenizer.decode(ids), "max_tokens": workload.reply_tokens}
            for ids in prose.prompts(workload)
        ]
        with tqdm(desc=label, total=len(bodies), unit="request", mininterval=1) as progress:
            timings = send_all(endpoint, bodies, workload.clients, progress.update)
        return figures_of(timings, workload.reply_tokens)

    measure(WARM_UP, "warm-up")
    runs: dict[str, list[Figures]] = {name: [] for name in flags.workloads or WORKLOADS}
    for run_index in range(flags.runs):
        for name, figures in runs.items():
            figures.append(measure(WORKLOADS[name], f"{name}, run {run_index + 1} of {flags.runs}"))
    results = {name: medians(figures) for name, figures in runs.items()}
    print(table(results), file=sys.stderr if flags.json else sys.stdout)
    if flags.json:
        workloads = {name: asdict(WORKLOADS[name]) | results[name] | {"runs": runs[name]} for name in runs}
        report = {"url": endpoint.url, "model": model, "temperature": flags.temperature, "seed": seed}
        print(json.dumps(report | {"workloads": workloads}, indent=2))
    return 0


def send_all(
    endpoint: Endpoint, bodies: list[dict[str, Any]], clients: int, on_finished: Callable[[], object]
) -> list[Timing]:
    """Each client sends its next request as soon as its last has ended."""
    waiting = iter(bodies)
    outcomes: queue.SimpleQueue[Timing | Exception] = queue.SimpleQueue()

    def client() -> None:
        try:
            for body in waiting:
                outcomes.put(endpoint.complete(body))
        except Exception as error:
            outcomes.put(error)

    # Daemons, so that a failure or Ctrl-C need not wait for the other streams.
    for _ in range(clients):
        threading.Thread(target=client, daemon=True).start()
    timings = []
    for _ in bodies:
        outcome = outcomes.get()
        if isinstance(outcome, Exception):
            raise outcome
        timings.append(outcome)
        on_finished()
    return timings
