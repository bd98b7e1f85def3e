"""Checks and times the CUDA back end on one GPU, on random weights of Llama-3-8B's shape.

python -m benchmarks.gpu              meant for a GPU of 80 GB
python -m benchmarks.gpu --dry-run    the same steps on a tiny shape, in Triton's interpreter

It needs only PyTorch, Triton and Transformers: no network, server or built extension. Each result
is a line of JSON as soon as it is known, and the exit code is 1 if a check failed.
"""

import argparse
import inspect
import json
import os
import random
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import transformers

from gpu_workers.backends.interface import Linear
from gpu_workers.backends.selection import select_backend
from gpu_workers.batch import Batch, Draw, Pick
from gpu_workers.distributed.group import TensorParallelGroup
from gpu_workers.engine.engine import Engine
from gpu_workers.kv_cache.sizing import capacity_of, choose_limits
from gpu_workers.loading import load_weights
from gpu_workers.models.architecture import WeightName
from gpu_workers.models.registry import describe
from gpu_workers.weights.checkpoint import Checkpoint
from tokenline.protocol.request import Job, SamplingParams
from tokenline.runtime.settings import Settings

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500000.0},
}
TINY = LLAMA_3_8B | {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2}


class LiveWeights(Checkpoint):
    """Reads from a model in memory, so that nothing has to be written to disk."""

    def __init__(self, model: Any) -> None:
        super().__init__([])
        self._tensors = {name.removeprefix("model."): tensor for name, tensor in model.state_dict().items()}

    def affine(self, stored: WeightName, layer: int, outputs: range, inputs: int) -> Linear:
        return Linear(self._tensors[f"{stored.name.format(layer)}.weight"])

    def norm_weights(self, stored: WeightName, layer: int, width: int) -> tuple[torch.Tensor, None]:
        return self._tensors[f"{stored.name.format(layer)}.weight"].float(), None


class Trial:
    def __init__(self, dry_run: bool, dtype: str) -> None:
        self.batches, self.prompt, self.reply = ((1, 3), 9, 3) if dry_run else ((1, 32, 256), 128, 64)
        cache_tokens = self.batches[-1] * (self.prompt + self.reply + 64)
        settings = Settings(device="cuda", dtype=dtype, speculate=0, kv_cache_tokens=cache_tokens)
        config = transformers.AutoConfig.for_model("llama", **(TINY if dry_run else LLAMA_3_8B))
        self.architecture = describe(config.to_dict())
        backend = select_backend(settings, self.architecture, 0)
        torch.manual_seed(0)
        with backend.device:
            self.theirs = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
        self.weights = load_weights(
            self.architecture, LiveWeights(self.theirs), backend, TensorParallelGroup(), max
        )
        self.limits = choose_limits(self.weights, settings, TensorParallelGroup())
        self.executor: Any = self.weights.prepare(capacity_of(self.weights, self.limits))
        self.device = backend.device
        self._random = random.Random(0)

    def prompts(self, count: int, length: int | None = None) -> list[tuple[int, ...]]:
        tokens = range(self.architecture.vocabulary)
        return [tuple(self._random.choices(tokens, k=length or self.prompt)) for _ in range(count)]

    def engine(self, jobs: list[Job], **limits: int) -> Engine:
        def run(batch: Batch, draws: list[Draw]) -> list[Pick]:
            self.executor.forward(batch)
            return self.executor.sample(draws)

        engine = Engine(replace(self.limits, **limits), run, None)
        for index, job in enumerate(jobs):
            engine.add(str(index), job)
        return engine

    def generate(self, jobs: list[Job], **limits: int) -> list[list[tuple[Any, ...]]]:
        engine, replies = self.engine(jobs, **limits), [[] for _ in jobs]
        while engine.attempts:
            result = engine.step()
            assert not result.failures, result.failures
            for token in result.tokens:
                replies[int(token.attempt)].append((token.token_id, token.logprob, token.top_logprobs))
        return replies

    def seconds(self, work: Callable[[], object], turns: int) -> float:
        torch.get_device_module(self.device).synchronize()
        start = time.perf_counter()
        for _ in range(turns):
            work()
        torch.get_device_module(self.device).synchronize()
        return (time.perf_counter() - start) / turns


def self_check(trial: Trial) -> dict[str, Any]:
    weights = trial.weights
    name = torch.cuda.get_device_name() if trial.device.type == "cuda" else "none"
    return {"passed": weights.backend.startswith("cuda") and weights.deterministic, "gpu": name}


def correctness(trial: Trial) -> dict[str, Any]:
    """Rounding adds up over 32 layers, so the bar is how far Transformers itself is from float32."""
    (prompt,) = trial.prompts(1)
    (ours,) = trial.generate([Job((prompt,), (trial.reply,), SamplingParams(seed=1, echo=True))])
    tokens = torch.tensor([token for token, _, _ in ours], device=trial.device)

    def their_logprobs() -> torch.Tensor:
        return (
            trial.theirs(tokens[None]).logits[0, :-1].float().log_softmax(1).gather(1, tokens[1:, None])[:, 0]
        )

    rounded, hooks, narrow = their_logprobs(), [], trial.theirs.dtype
    # One weight at a time in float32, since all of them would need another 16 GB.
    for module in trial.theirs.modules():
        if hasattr(module, "weight"):
            hooks.append(module.register_forward_pre_hook(lambda own, _: own.float() and None))
            hooks.append(module.register_forward_hook(lambda own, *_: own.to(narrow) and None))
    exact = their_logprobs()
    for hook in hooks:
        hook.remove()
    our_error = float((exact.new_tensor([logprob for _, logprob, _ in ours[1:]]) - exact).abs().mean())
    their_error = float((rounded - exact).abs().mean())
    return {"passed": our_error <= 2 * their_error + 0.01, "our_error": our_error, "their_error": their_error}


def mixed_jobs(trial: Trial) -> list[Job]:
    styles: list[dict[str, Any]] = [
        {"temperature": 0},
        {"top_p": 0.9},
        {"top_k": 40, "frequency_penalty": 0.5},
    ]
    return [
        Job(
            tuple(trial.prompts(1, 1 + index * 37 % trial.prompt)),
            (trial.reply // 4 + 2,),
            SamplingParams(seed=index, top_logprobs=2, **styles[index % 3]),
        )
        for index in range(trial.batches[-1])
    ]


def bit_identity(trial: Trial) -> dict[str, Any]:
    jobs = mixed_jobs(trial)
    together = trial.generate(jobs)
    same = {
        "alone": [trial.generate([job])[0] for job in jobs[:6]] == together[:6],
        "in_small_batches": trial.generate(jobs[:40], sequences=13) == together[:40],
        "in_odd_chunks": trial.generate(jobs[:6], step_tokens=7) == together[:6],
    }
    return {"passed": all(same.values())} | same


def graph_replay(trial: Trial) -> dict[str, Any]:
    jobs, graphs = mixed_jobs(trial)[:21], trial.executor.graphs
    replayed, with_graphs = trial.generate(jobs), our_step_seconds(trial, 1)
    trial.executor.graphs = {}
    eager, without = trial.generate(jobs), our_step_seconds(trial, 1)
    trial.executor.graphs = graphs
    return {
        "passed": bool(graphs) and replayed == eager,
        "speed_up_at_batch_1": round(without / with_graphs, 2),
    }


def our_step_seconds(trial: Trial, batch: int) -> float:
    """Of decoding, with the scheduler and the sampler."""
    jobs = [
        Job((prompt,), (trial.reply + 32,), SamplingParams(temperature=0)) for prompt in trial.prompts(batch)
    ]
    engine = trial.engine(jobs, prefill_tokens=trial.limits.step_tokens)
    while len(engine.step().tokens) < batch:
        pass
    return trial.seconds(engine.step, trial.reply)


def their_step_seconds(trial: Trial, batch: int) -> float:
    state = {"input_ids": torch.tensor(trial.prompts(batch), device=trial.device)}
    # Transformers renamed it.
    name = "cache" if "cache" in inspect.signature(trial.theirs.forward).parameters else "past_key_values"
    state[name] = transformers.DynamicCache()

    def step() -> None:
        state["input_ids"] = trial.theirs(**state, use_cache=True, logits_to_keep=1).logits.argmax(-1)

    trial.seconds(step, 2)
    return trial.seconds(step, trial.reply)


def speed(trial: Trial) -> dict[str, Any]:
    model, source = trial.architecture, torch.ones(trial.weights.weight_bytes // 64, device=trial.device)
    trial.seconds(source.sum, 3)
    bandwidth = source.nbytes / trial.seconds(source.sum, 20)
    # A step reads every weight but the embedding table, and each sequence's cache.
    weight_bytes = 2 * (model.layer_parameters + model.vocabulary * model.hidden_size)
    cache_bytes = trial.weights.block_bytes / 16 * (trial.prompt + trial.reply / 2)
    report: dict[str, Any] = {"read_gb_per_s": round(bandwidth / 1e9)}
    for batch in trial.batches:
        ours, theirs = batch / our_step_seconds(trial, batch), batch / their_step_seconds(trial, batch)
        limit = batch * bandwidth / (weight_bytes + batch * cache_bytes)
        rates = {
            "tokenline": ours,
            "transformers": theirs,
            "limit": limit,
            "percent_of_limit": 100 * ours / limit,
        }
        report[f"tokens_per_s_at_batch_{batch}"] = {name: round(rate, 1) for name, rate in rates.items()}
    return report


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--dry-run", action="store_true")
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    flags, start = parser.parse_args(), time.monotonic()
    if flags.dry_run and os.environ.get("TRITON_INTERPRET") != "1":
        # Triton reads this as it is imported, which Transformers may already have done.
        os.execve(sys.executable, sys.orig_argv, os.environ | {"TRITON_INTERPRET": "1"})
    if not (flags.dry_run or torch.cuda.is_available()):
        parser.error("there is no GPU here; --dry-run needs none")
    torch.set_grad_enabled(False)
    trial, passed = Trial(flags.dry_run, flags.dtype), True
    for part in (self_check, correctness, bit_identity, graph_replay, speed):
        result = part(trial)
        print(
            json.dumps({"part": part.__name__, **result, "at_s": round(time.monotonic() - start)}), flush=True
        )
        passed &= result.get("passed", True)
        if not trial.weights.backend.startswith("cuda"):
            break
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
