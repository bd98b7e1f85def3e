"""What adapters cost on the engine alone: each client has its own, against no adapters at all.

python -m benchmarks.lora [--adapters 16] [--rank 16] [--runs 1] [any flag of tokenline serve] [WORKLOAD ...]

The two cases take single steps in turns, so both meet the same noise. Draft tokens are off, since the cases
write different text.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.engine import prose_for
from gpu_workers.engine.engine import Engine
from gpu_workers.loading import load_model
from gpu_workers.model_runner import ModelRunner
from tokenline.bench.workloads import WARM_UP, WORKLOADS, Prose, Workload
from tokenline.protocol.models import Adapter
from tokenline.protocol.request import Job, SamplingParams
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.settings import add_flags, read_settings


def write_adapter(runner: ModelRunner, folder: Path, rank: int) -> Adapter:
    """A random one for what PEFT calls all-linear."""
    assert runner.weights.lora_targets
    tensors = {}
    for name, target in runner.weights.lora_targets.by_module.items():
        if not (target.is_embedding or name == "lm_head"):
            tensors[f"{name}.lora_A.weight"] = torch.randn(rank, target.num_inputs) * 0.01
            tensors[f"{name}.lora_B.weight"] = torch.randn(target.num_outputs, rank) * 0.01
    folder.mkdir()
    save_file(
        {name: tensor.bfloat16() for name, tensor in tensors.items()}, folder / "adapter_model.safetensors"
    )
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return Adapter(str(folder), runner.adapter_loader.library.fetch(Adapter(str(folder))).id)


def load_all(engine: Engine, adapters: list[Adapter]) -> None:
    for adapter in adapters:
        engine.add(adapter.id, Job(((1,),), (1,), SamplingParams(), adapter=adapter))
    while engine.attempts:
        assert not engine.step().failures


def seconds_in_turns(
    plain: Engine, adapted: Engine, adapters: list[Adapter], workload: Workload, prose: Prose
) -> tuple[float, float]:
    waiting, seconds = prose.prompts(workload), {plain: 0.0, adapted: 0.0}
    while waiting or plain.attempts or adapted.attempts:
        while waiting and len(plain.attempts) < workload.clients:
            job = Job((tuple(waiting.pop()),), (workload.reply_tokens,), SamplingParams(temperature=0))
            plain.add(str(len(waiting)), job)
            adapted.add(str(len(waiting)), replace(job, adapter=adapters[len(waiting) % len(adapters)]))
        for engine in random.sample(list(seconds), 2):
            started_at = time.perf_counter()
            engine.step()
            seconds[engine] += time.perf_counter() - started_at
    return seconds[plain], seconds[adapted]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=["chat"])
    parser.add_argument("--adapters", type=int, default=16)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--runs", type=int, default=1)
    add_flags(parser)
    flags = parser.parse_args()
    settings = read_settings(flags)
    settings = replace(
        settings,
        speculate=0,
        weight_store=False,
        kv_cache_tokens=settings.kv_cache_tokens or 16384,
        max_loras=max(settings.max_loras, flags.adapters),
    )
    runners = [load_model(ModelFiles.of(settings), settings) for _ in range(2)]
    plain, adapted = (runner.make_engine() for runner in runners)
    with tempfile.TemporaryDirectory() as folder:
        adapters = [
            write_adapter(runners[1], Path(folder, str(n)), flags.rank) for n in range(flags.adapters)
        ]
        started_at = time.perf_counter()
        load_all(adapted, adapters)
    report: dict[str, object] = {
        "backend": runners[0].weights.backend,
        "seconds to load one": round((time.perf_counter() - started_at) / len(adapters), 3),
    }
    prose = prose_for(settings.model)
    seconds_in_turns(plain, adapted, adapters, WARM_UP, prose)
    for name in flags.workloads:
        workload = WORKLOADS[name]
        runs = [seconds_in_turns(plain, adapted, adapters, workload, prose) for _ in range(flags.runs)]
        plain_seconds, adapted_seconds = map(statistics.median, zip(*runs, strict=True))
        num_tokens = workload.requests * workload.reply_tokens
        report[name] = {
            "tokens/s with none": round(num_tokens / plain_seconds, 1),
            "tokens/s with adapters": round(num_tokens / adapted_seconds, 1),
            "share of the speed": round(plain_seconds / adapted_seconds, 3),
        }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
