"""The parts of the GPU benchmark that measure speed. Each yields results as it goes."""

import statistics
import time
from array import array
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers

from benchmarks.gpu.harness import Harness
from benchmarks.gpu.supervisor import Result
from gpu_workers.backends.cuda.backend import CudaBackend
from gpu_workers.backends.cuda.executor import capture_graph
from gpu_workers.backends.cuda.sampler import CudaSampler
from gpu_workers.backends.fallback.executors import cache_argument
from gpu_workers.backends.interface import BatchLimits
from gpu_workers.batch import Batch
from gpu_workers.distributed.group import TensorParallelGroup
from gpu_workers.kv_cache.spec import BLOCK_SIZE, KVCacheSpec, blocks_for
from gpu_workers.layers.operations import FusedLinear, Linear
from gpu_workers.models.architecture import ExpertsConfig
from gpu_workers.sampling.interface import SamplerInput

# Of the limit that memory bandwidth sets, and of cuBLAS's speed.
DECODE_AIM_PERCENT, PREFILL_AIM_PERCENT = 75, 85
HOST_AIM_MS = 2


def eager_speed(harness: Harness) -> Iterator[Result]:
    yield {"gpu": torch.cuda.get_device_name() if harness.device.type == "cuda" else "none"}
    engine = harness.decoding_engine(harness.prompts(1), use_graphs=False)
    yield {"batch": 1, "tokens_per_s": round(1 / harness.mean_seconds(engine.step, harness.reply_tokens), 1)}


def decode_speed(harness: Harness) -> Iterator[Result]:
    yield {"read_gb_per_s": round(harness.bytes_per_s / 1e9)}
    for batch in harness.batch_sizes:
        yield _decoding(harness, batch, harness.prompt_tokens)


def prefill_speed(harness: Harness) -> Iterator[Result]:
    """A layer's matmuls beside cuBLAS's, taking turns; and then whole prompts."""
    model = harness.architecture
    attention, hidden, intermediate = (
        model.attention_layers[0],
        model.hidden_size,
        _intermediate_size(harness),
    )
    shapes = {
        "qkv_proj": ((attention.num_heads + 2 * attention.num_kv_heads) * attention.head_dim, hidden),
        "o_proj": (hidden, attention.num_heads * attention.head_dim),
        "gate_up_proj": (2 * intermediate, hidden),
        "down_proj": (hidden, intermediate),
    }
    for num_rows in harness.prefill_sizes:
        seconds = {name: _matmul_seconds(harness, name, num_rows, *shape) for name, shape in shapes.items()}
        ours, theirs = map(sum, zip(*seconds.values(), strict=True))
        yield {
            "rows": num_rows,
            "percent_of_cublas": round(100 * theirs / ours, 1),
            "aim": PREFILL_AIM_PERCENT,
            **{name: round(100 * cublas / own, 1) for name, (own, cublas) in seconds.items()},
        }
    for length in harness.prefill_sizes:
        # The first time may compile.
        seconds_taken = [_prefill_seconds(harness, length) for _ in range(2)][-1]
        yield {"prompt": length, "tokens_per_s": round(length / seconds_taken)}


def long_context_speed(harness: Harness) -> Iterator[Result]:
    length = harness.long_context
    yield {"prompt": length, "tokens_per_s": round(length / _prefill_seconds(harness, length))}
    yield _decoding(harness, 1, length)


def sampling_speed(harness: Harness) -> Iterator[Result]:
    """From launch to outputs, on logits about as peaked as a trained model's."""
    vocab_size, plain = harness.architecture.vocab_size, SamplerInput(0, temperature=1.0, uniform=0.5)
    styles = {
        "greedy": replace(plain, temperature=0),
        "temperature": plain,
        "top_p": replace(plain, top_p=0.9),
        "everything": replace(
            plain,
            top_k=40,
            top_p=0.9,
            num_top_logprobs=5,
            frequency_penalty=0.5,
            history=array("i", harness.prompts(1, 8 * harness.prompt_tokens)[0]),
            grammar_bitmask=b"\x7f" * (vocab_size // 8),
        ),
    }
    for num_rows in harness.batch_sizes[0], harness.batch_sizes[-1]:
        logits = 4 * torch.randn(num_rows, vocab_size, device=harness.device)
        sampler, result = CudaSampler(num_rows, vocab_size, harness.device), {"rows": num_rows}
        for name, params in styles.items():
            launch = partial(sampler.launch, logits, [replace(params, row=row) for row in range(num_rows)])
            launch()()
            seconds = harness.mean_seconds(lambda launch=launch: launch()(), harness.reply_tokens // 2)
            result[f"{name}_ms"] = round(1000 * seconds, 3)
        yield result


def host_time(harness: Harness) -> Iterator[Result]:
    """Of a step whose device has already finished, so that none of it is waiting."""
    batch = harness.batch_sizes[-1]
    engine, times = harness.decoding_engine(harness.prompts(batch), temperature=1.0, top_p=0.9), []
    for _ in range(harness.reply_tokens):
        harness.synchronize()
        start = time.perf_counter()
        engine.step()
        times.append(time.perf_counter() - start)
    yield {"batch": batch, "host_ms": round(1000 * statistics.mean(times), 2), "aim": HOST_AIM_MS}


def expert_speed(harness: Harness) -> Iterator[Result]:
    experts = harness.of_model("qwen3-30b-a3b")
    for batch in harness.batch_sizes:
        yield _decoding(experts, batch, harness.prompt_tokens)
    length = harness.prefill_sizes[-1]
    yield {"prompt": length, "tokens_per_s": round(length / _prefill_seconds(experts, length))}


def quantized_speed(harness: Harness) -> Iterator[Result]:
    quantized = harness.of_model("llama-3-8b-int4")
    for batch in harness.batch_sizes[:-1]:
        yield _decoding(quantized, batch, harness.prompt_tokens)


def transformers_speed(harness: Harness) -> Iterator[Result]:
    for batch in harness.batch_sizes:
        yield {"batch": batch, "tokens_per_s": round(batch / _transformers_step_seconds(harness, batch), 1)}


def _decoding(harness: Harness, batch: int, prompt_tokens: int) -> Result:
    """With the scheduler and the sampler, beside the limit that the measured memory bandwidth sets."""
    engine = harness.decoding_engine(harness.prompts(batch, prompt_tokens))
    rate = batch / harness.mean_seconds(engine.step, harness.reply_tokens)
    cache_bytes = harness.weights.block_bytes / BLOCK_SIZE * (prompt_tokens + harness.reply_tokens / 2)
    limit = batch * harness.bytes_per_s / (_weight_bytes_read(harness, batch) + batch * cache_bytes)
    rates = {"tokens_per_s": rate, "limit": limit, "percent_of_limit": 100 * rate / limit}
    rounded = {name: round(value, 1) for name, value in rates.items()}
    return {"batch": batch, "context": prompt_tokens, **rounded, "aim": DECODE_AIM_PERCENT}


def _weight_bytes_read(harness: Harness, batch: int) -> float:
    """All but the embedding table, and the experts that no token would pick if routing were even."""
    model = harness.architecture
    num_unread = float(model.vocab_size * model.hidden_size)
    for experts in (layer.feed_forward for layer in model.layers):
        if isinstance(experts, ExpertsConfig):
            router = experts.router
            num_idle = router.num_experts * (1 - router.top_k / router.num_experts) ** batch
            num_unread += num_idle * 3 * experts.intermediate_size * model.hidden_size
    return harness.weights.weight_bytes - harness.dtype.itemsize * num_unread


def _intermediate_size(harness: Harness) -> int:
    feed_forward: Any = harness.architecture.layers[0].feed_forward
    return int(feed_forward.intermediate_size)


def _prefill_seconds(harness: Harness, length: int) -> float:
    engine = harness.engine([harness.one_token_job(length)], use_graphs=True)

    def run_to_end() -> None:
        while engine.attempts:
            assert not engine.step().failures

    return harness.mean_seconds(run_to_end, 1)


def _matmul_seconds(
    harness: Harness, name: str, num_rows: int, num_outputs: int, num_inputs: int
) -> tuple[float, float]:
    """Ours with its activation or residual, and cuBLAS's without."""
    backend, options = (
        CudaBackend(harness.device, harness.dtype),
        {"device": harness.device, "dtype": harness.dtype},
    )
    rows, weight = (
        torch.randn(num_rows, num_inputs, **options),
        torch.randn(num_outputs, num_inputs, **options) / 64,
    )
    linear, residual = FusedLinear(Linear(weight)), None
    if name == "gate_up_proj":
        gate, up = weight.chunk(2)
        linear = FusedLinear(Linear(gate), activation="silu", up_proj=Linear(up))
    elif name != "qkv_proj":
        residual = torch.zeros(num_rows, num_outputs, device=harness.device)
    ours = partial(_operations_for(backend, num_rows).linear, rows, backend.pack(linear), residual)
    graphs = [_as_graph(harness, work) for work in (ours, lambda: rows @ weight.T)]
    turns = [[harness.mean_seconds(graph, 1) for graph in graphs] for _ in range(2 if harness.dry_run else 6)]
    own, cublas = map(statistics.median, zip(*turns[1:], strict=True))
    return own, cublas


def _as_graph(harness: Harness, work: Callable[[], object]) -> Callable[[], None]:
    """Of many repeats. Launched one by one, a small matmul would take less time than its Python."""

    def repeat() -> None:
        for _ in range(harness.reply_tokens // 2):
            work()

    return repeat if harness.dry_run else capture_graph(repeat)


def _operations_for(backend: CudaBackend, num_rows: int) -> Any:
    """Those of a step that has this many rows."""
    seen, batch = [], Batch()
    batch.add_chunk([0] * num_rows, 0, range(blocks_for(num_rows)), num_logits=num_rows)

    def forward(operations: Any) -> torch.Tensor:
        seen.append(operations)
        return torch.zeros(num_rows, 1, device=backend.device)

    limits = BatchLimits(num_rows, num_rows, 1, num_rows, 1)
    backend.make_eager_executor(forward, KVCacheSpec(()), limits, TensorParallelGroup()).forward(batch)
    return seen[-1]


def _transformers_step_seconds(harness: Harness, batch: int) -> float:
    model = harness.transformers_model
    inputs = {
        "input_ids": torch.tensor(harness.prompts(batch), device=harness.device),
        cache_argument(model): transformers.DynamicCache(),
    }

    def step() -> None:
        inputs["input_ids"] = model(**inputs, use_cache=True, logits_to_keep=1).logits.argmax(-1)

    harness.mean_seconds(step, 2)
    return harness.mean_seconds(step, harness.reply_tokens)
