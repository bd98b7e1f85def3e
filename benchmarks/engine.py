"""The workloads of `tokenline bench` on the engine alone, with no HTTP, Redis or other process.

python -m benchmarks.engine [--runs N] [any flag of tokenline serve] [WORKLOAD ...]
"""

import argparse
import secrets
import time
from typing import Any

from tokenizers import Tokenizer

from gpu_workers.engine.engine import Engine
from gpu_workers.loading import load_model
from tokenline.bench.endpoint import Timing
from tokenline.bench.figures import Figures, figures_of, medians, table
from tokenline.bench.workloads import WARM_UP, WORKLOADS, Prose, Workload
from tokenline.protocol.request import Job, SamplingParams
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.settings import add_flags, read_settings


def prose_for(model: str, seed: int | None = None) -> Prose:
    tokenizer: Any = Tokenizer.from_file(str(ModelFiles(model).folder / "tokenizer.json"))
    return Prose(tokenizer, secrets.randbits(32) if seed is None else seed)


def measure(engine: Engine, workload: Workload, prose: Prose) -> Figures:
    waiting, timings = prose.prompts(workload), {}
    while waiting or engine.attempts:
        while waiting and len(engine.attempts) < workload.clients:
            attempt = str(len(waiting))
            timings[attempt] = Timing(time.perf_counter(), [])
            engine.add(
                attempt, Job((tuple(waiting.pop()),), (workload.reply_tokens,), SamplingParams(temperature=0))
            )
        for token in engine.step().tokens:
            timings[token.attempt].chunks.append(time.perf_counter())
    return figures_of(list(timings.values()), workload.reply_tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--runs", type=int, default=3)
    add_flags(parser)
    flags = parser.parse_args()
    settings = read_settings(flags)
    engine, prose = load_model(ModelFiles(settings.model), settings).make_engine(), prose_for(settings.model)
    measure(engine, WARM_UP, prose)
    results = {
        name: medians([measure(engine, WORKLOADS[name], prose) for _ in range(flags.runs)])
        for name in flags.workloads
    }
    print(table(results))


if __name__ == "__main__":
    main()
