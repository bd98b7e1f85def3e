"""The host's part of a CUDA decoding step, with no GPU.

python -m benchmarks.host_step [--rows 256] [--rounds 7]

The real engine and executor plan each step, fill its buffers and read its outputs. Only the driver's calls
are left out: one graph, two kernels and three copies, for which memory is copied here. The GPU benchmark's
`host_time` has those too. The cases take turns. A round gives a mean, and figures are the rounds' median.
"""

import argparse
import json
import random
import statistics
import time
from collections import defaultdict
from typing import Any

import torch

from benchmarks.gpu.models import RandomCheckpoint, config_of
from gpu_workers.backends.cuda import executor, sampler
from gpu_workers.backends.cuda.backend import CudaBackend
from gpu_workers.backends.interface import CPU
from gpu_workers.distributed.group import TensorParallelGroup
from gpu_workers.engine.engine import Engine
from gpu_workers.engine.scheduler import SchedulerConfig
from gpu_workers.kv_cache.spec import blocks_for
from gpu_workers.limits import batch_limits
from gpu_workers.loading import load_weights
from gpu_workers.models.registry import describe
from gpu_workers.worker import Worker
from tokenline.protocol import codec
from tokenline.protocol.messages import Assignment
from tokenline.protocol.request import Job, SamplingParams
from tokenline.runtime.collector import tune_garbage_collector

_SAMPLED = {"temperature": 0.7, "top_k": 40, "top_p": 0.9}
# Each is the prompts' mean length, and the sampling.
CASES: dict[str, tuple[int, dict[str, Any]]] = {
    "greedy": (1000, {"temperature": 0}),
    "top-k and top-p": (1000, _SAMPLED),
    "8,000 tokens each": (8000, _SAMPLED),
    "frequency penalty and 5 logprobs": (1000, _SAMPLED | {"frequency_penalty": 0.5, "top_logprobs": 5}),
    "repetition penalty": (1000, _SAMPLED | {"repetition_penalty": 1.1}),
}
_NUM_STEPS = 320


class _Samples:
    """In a kernel's place. Every result is token 1."""

    def __getitem__(self, grid: Any) -> Any:
        return lambda results=None, **arguments: results is None or results.fill_(1)


def measure(num_rows: int, prompt_tokens: int, sampling: dict[str, Any]) -> dict[str, float]:
    length = 2 * prompt_tokens + 1000
    model = config_of("llama-3-8b", is_tiny=True).to_dict() | {"max_position_embeddings": length}
    model |= {"num_attention_heads": 4}
    checkpoint = RandomCheckpoint(CPU, torch.bfloat16, is_quantized=False)
    weights = load_weights(
        describe(model), checkpoint, CudaBackend(CPU, torch.bfloat16), TensorParallelGroup()
    )
    config = SchedulerConfig(num_rows * blocks_for(length), length, 1024, num_rows, 512, 16, 64)
    runner: Any = weights.make_executor(batch_limits(weights, config))
    runner.graphs = dict.fromkeys(runner.graphs, lambda: None)
    worker, rng = Worker(Engine(config, None, None, async_model=runner)), random.Random(0)
    # One prefix, so that all are decoding within a few steps.
    prompt = tuple(rng.choices(range(weights.vocab_size), k=2 * prompt_tokens))
    for index in range(num_rows):
        own_prompt = prompt[: rng.randrange(prompt_tokens // 2, 3 * prompt_tokens // 2)]
        job = Job((own_prompt,), (900,), SamplingParams(seed=index, **sampling))
        worker.receive(Assignment(f"{index:032x}", "", job, 0, {0: b""}, 2, "", "", False))
    while len(worker.engine.step().tokens) < num_rows:
        pass

    # As a worker does once it has started.
    tune_garbage_collector()
    times = defaultdict(list)
    for _ in range(_NUM_STEPS):
        start = time.perf_counter()
        output = worker.engine.step()
        stepped = time.perf_counter()
        worker.send_tokens(output)
        codec.encode(worker.outbox.pop()[1])
        times["step_ms"].append(stepped - start)
        times["message_ms"].append(time.perf_counter() - stepped)
        assert len(output.tokens) == num_rows
    return {name: round(1000 * statistics.mean(values), 2) for name, values in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=7)
    flags = parser.parse_args()
    torch.set_num_threads(1)
    executor.fill_pending_tokens = sampler.sample_tokens = _Samples()
    rounds = [{name: measure(flags.rows, *case) for name, case in CASES.items()} for _ in range(flags.rounds)]
    for name in CASES:
        medians = {part: statistics.median(one[name][part] for one in rounds) for part in rounds[0][name]}
        best = {"best_step_ms": min(one[name]["step_ms"] for one in rounds)}
        print(json.dumps({"case": name, "rows": flags.rows} | medians | best))


if __name__ == "__main__":
    main()
