"""The parts of the GPU benchmark, and the child process that runs them. Each yields results as it goes."""

import argparse
import json
import os
import traceback
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
import transformers

from benchmarks.gpu.harness import Harness
from benchmarks.gpu.supervisor import CANNOT_RUN, END_OF_PART, Result
from gpu_workers.backends.cuda import self_check as kernel_check
from gpu_workers.backends.fallback.executors import cache_argument
from gpu_workers.kv_cache.spec import BLOCK_SIZE
from tokenline.protocol.request import Job, SamplingParams


def eager_speed(harness: Harness) -> Iterator[Result]:
    yield {"gpu": torch.cuda.get_device_name() if harness.device.type == "cuda" else "none"}
    yield {"batch": 1, "tokens_per_s": round(1 / _step_seconds(harness, 1, use_graphs=False), 1)}


def decode_speed(harness: Harness) -> Iterator[Result]:
    """Beside the limit that the measured memory bandwidth sets."""
    model = harness.architecture
    source = torch.ones(harness.weights.weight_bytes // 64, device=harness.device)
    harness.mean_seconds(source.sum, 3)
    bytes_per_s = source.nbytes / harness.mean_seconds(source.sum, 20)
    yield {"read_gb_per_s": round(bytes_per_s / 1e9)}
    # A step reads every weight but the embedding table, and each sequence's cache.
    weight_bytes = harness.dtype.itemsize * (
        model.num_active_parameters + model.vocab_size * model.hidden_size
    )
    mean_context = harness.prompt_tokens + harness.reply_tokens / 2
    cache_bytes = harness.weights.block_bytes / BLOCK_SIZE * mean_context
    for batch in harness.batch_sizes:
        rate = batch / _step_seconds(harness, batch, use_graphs=True)
        limit = batch * bytes_per_s / (weight_bytes + batch * cache_bytes)
        rates = {"tokens_per_s": rate, "limit": limit, "percent_of_limit": 100 * rate / limit}
        yield {"batch": batch} | {name: round(value, 1) for name, value in rates.items()}


def transformers_speed(harness: Harness) -> Iterator[Result]:
    for batch in harness.batch_sizes:
        yield {"batch": batch, "tokens_per_s": round(batch / _transformers_step_seconds(harness, batch), 1)}


def self_check(harness: Harness) -> Iterator[Result]:
    result = kernel_check.run(harness.device, harness.dtype, harness.architecture)
    yield {
        "passed": result.batch_invariant and not result.wrong_kernels,
        "wrong_kernels": sorted(result.wrong_kernels),
        "batch_invariant": result.batch_invariant,
    }


def correctness(harness: Harness) -> Iterator[Result]:
    """Rounding adds up over 32 layers, so the bar is how far Transformers itself is from float32."""
    model, (prompt,) = harness.transformers_model, harness.prompts(1)
    (ours,) = harness.generate([Job((prompt,), (harness.reply_tokens,), SamplingParams(seed=1, echo=True))])
    tokens = torch.tensor([token for token, _, _ in ours], device=harness.device)

    def their_logprobs() -> torch.Tensor:
        logprobs = model(tokens[None]).logits[0, :-1].float().log_softmax(1)
        return logprobs.gather(1, tokens[1:, None])[:, 0]

    def widen(module: Any, *_: Any) -> None:
        module.float()

    def narrow(module: Any, *_: Any) -> None:
        module.to(harness.dtype)

    rounded, hooks = their_logprobs(), []
    # One weight at a time in float32, since all of them would need another 16 GB.
    for module in model.modules():
        if hasattr(module, "weight"):
            hooks += [module.register_forward_pre_hook(widen), module.register_forward_hook(narrow)]
    exact = their_logprobs()
    for hook in hooks:
        hook.remove()
    our_error = float((exact.new_tensor([logprob for _, logprob, _ in ours[1:]]) - exact).abs().mean())
    their_error = float((rounded - exact).abs().mean())
    yield {"passed": our_error <= 2 * their_error + 0.01, "our_error": our_error, "their_error": their_error}


def batch_invariance(harness: Harness) -> Iterator[Result]:
    jobs = _mixed_jobs(harness)
    together = harness.generate(jobs)
    yield {"case": "alone", "passed": [harness.generate([job])[0] for job in jobs[:6]] == together[:6]}
    yield {"case": "small batches", "passed": harness.generate(jobs[:40], max_num_seqs=13) == together[:40]}
    in_odd_chunks = harness.generate(jobs[:6], max_num_batched_tokens=7)
    yield {"case": "odd chunks", "passed": in_odd_chunks == together[:6]}


def graph_replay(harness: Harness) -> Iterator[Result]:
    jobs = _mixed_jobs(harness)[:21]
    yield {
        "passed": bool(harness.graphs) and harness.generate(jobs, use_graphs=True) == harness.generate(jobs)
    }


def _mixed_jobs(harness: Harness) -> list[Job]:
    styles: list[dict[str, Any]] = [
        {"temperature": 0},
        {"top_p": 0.9},
        {"top_k": 40, "frequency_penalty": 0.5},
    ]
    jobs = []
    for index in range(harness.batch_sizes[-1]):
        (prompt,) = harness.prompts(1, length=1 + index * 37 % harness.prompt_tokens)
        sampling = SamplingParams(seed=index, top_logprobs=2, **styles[index % 3])
        jobs.append(Job((prompt,), (harness.reply_tokens // 4 + 2,), sampling))
    return jobs


def _step_seconds(harness: Harness, batch: int, use_graphs: bool) -> float:
    """Of decoding, with the scheduler and the sampler."""
    greedy, max_tokens = SamplingParams(temperature=0), harness.reply_tokens + 32
    jobs = [Job((prompt,), (max_tokens,), greedy) for prompt in harness.prompts(batch)]
    engine = harness.engine(
        jobs, use_graphs, max_prefill_tokens=harness.scheduler_config.max_num_batched_tokens
    )
    while len((output := engine.step()).tokens) < batch:
        assert engine.attempts and not output.failures, output.failures
    # The first step that only decodes may still have kernels to compile.
    engine.step()
    return harness.mean_seconds(engine.step, harness.reply_tokens)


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


def _fail(problem: str, exit_code: int) -> NoReturn:
    print(json.dumps({"passed": False, "error": problem[:500]}), flush=True)
    # An orderly exit would wait for a device that may never answer.
    os._exit(exit_code)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="+")
    parser.add_argument("--dry-run", action="store_true")
    parser.add_argument("--dtype", required=True)
    flags = parser.parse_args()
    if not (flags.dry_run or torch.cuda.is_available()):
        _fail("there is no GPU here; --dry-run needs none", CANNOT_RUN)
    torch.set_grad_enabled(False)
    harness = Harness(flags.dry_run, flags.dtype)
    for part in flags.parts:
        try:
            for result in globals()[part](harness):
                print(json.dumps(result), flush=True)
        except Exception as error:
            traceback.print_exc()
            _fail(f"{type(error).__name__}: {error}", 1)
        print(END_OF_PART, flush=True)


if __name__ == "__main__":
    main()
