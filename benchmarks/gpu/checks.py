"""The parts of the GPU benchmark that check results. Each yields them as it goes."""

from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.gpu.harness import Harness
from benchmarks.gpu.supervisor import Result
from gpu_workers.backends.cuda import self_check as kernel_check
from tokenline.protocol.request import Job, SamplingParams


def self_check(harness: Harness) -> Iterator[Result]:
    """The hybrid has experts too."""
    for model, is_quantized in [("llama-3-8b", False), ("qwen3.5-35b-a3b", True)][
        : 1 if harness.dry_run else 2
    ]:
        result = kernel_check.run(
            harness.device, harness.dtype, harness.of_model(model).architecture, is_quantized
        )
        yield {
            "model": model,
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
    (prompt,) = harness.prompts(1, length=max(harness.prompt_tokens, harness.long_context // 8))
    (reply,) = harness.generate([Job((prompt,), (3,), jobs[0].sampling)])
    longer = Job(((*prompt, reply[0][0], reply[1][0]),), (1,), jobs[0].sampling)
    yield {"case": "decoded or prefilled", "passed": harness.generate([longer]) == [reply[2:]]}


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
