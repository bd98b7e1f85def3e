"""The cases whose bits every path with the shared numerics must give.

`python -m tests.release.golden_cases` records the cases that are new, and never changes another.
"""

import hashlib
import json
import struct
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from gpu_workers.backends.cpu.paths import SHARED_NUMERICS
from tests.support import hashed_models, quantized_checkpoints, quantized_models
from tests.support.adapters import hashed_adapter, loaded
from tests.support.engines import all_logits, generate, job, load

GOLDEN = Path(__file__).with_name(f"golden_bits_{SHARED_NUMERICS}.json")
# Longer than the sliding windows, and no multiple of a block.
PROMPT = [(index * 37 + 5) % hashed_models.VOCABULARY for index in range(53)]
RELEASE_JOBS = {
    "greedy": job(PROMPT, 8, temperature=0),
    "sampled": job(PROMPT[:19], 8, seed=7, temperature=0.9, top_k=100, top_p=0.95, repetition_penalty=1.1),
    "beams": job(PROMPT[:30], 8, beam_width=3, temperature=0),
}
JOBS = RELEASE_JOBS | {
    "top-p": job(PROMPT[:3], 8, seed=1, top_p=0.8, frequency_penalty=0.4, presence_penalty=0.3),
    "min-p": job(PROMPT[:5], 8, seed=2, temperature=1.3, min_p=0.05, logit_bias=((7, 2.5),), top_logprobs=3),
    "typical": job(PROMPT[:7], 8, seed=3, typical_p=0.6),
    "length-penalty": job(PROMPT[:9], 4, beam_width=2, temperature=0, length_penalty=0.7),
}


@dataclass(frozen=True)
class Case:
    # Writes a model into a folder, and returns what `--model` takes. Its bytes must be the same on any host.
    write: Callable[[Path], Path]
    settings: dict = field(default_factory=dict)
    # Of an adapter on every module, which all jobs then use.
    lora_rank: int = 0


CASES = {name: Case(partial(hashed_models.write_model, name=name)) for name in hashed_models.CONFIGS}
CASES |= {
    f"{name}-int8": Case(CASES[name].write, {"quantize": "int8"})
    for name in ("llama", "gpt2", "gemma4-moe", "gpt_oss", "qwen3_5_moe")
}
CASES["gpt2-int4"] = Case(CASES["gpt2"].write, {"quantize": "int4"})
CASES |= {
    name: Case(partial(quantized_models.write, name=name))
    for name in ("gguf-mix", "gguf-experts", "Q4_0", "MXFP4")
}


def _write_checkpoint(folder, format):
    hashed_models.write_model(folder, "llama", hidden_size=96, intermediate_size=160, head_dim=16)
    quantized_checkpoints.quantize_saved(folder, format)
    return folder


CASES |= {
    format: Case(partial(_write_checkpoint, format=format))
    for format in ("awq", "gptq-act-order", "compressed-mixed", "fp8-block")
}


CASES |= {
    f"{name}-lora": replace(CASES[name], lora_rank=rank)
    for name, rank in [("llama", 16), ("gptj", 5), ("gguf-mix", 19)]
}


def spell(output):
    """Tokens as `id:logprob`, with the logprob's float32 bits in hex."""
    return " ".join(f"{token}:{struct.pack('>f', logprob).hex()}" for token, logprob, _ in output)


def bits_of(name, folder, backend):
    """Tokens and logprobs of two jobs, to read; and digests of all jobs, and of a prompt's logits."""
    case = CASES[name]
    runner = load(
        case.write(folder), backend=backend, kv_cache_tokens=1024, weight_store=False, **case.settings
    )
    adapter = hashed_adapter(runner, folder / "lora", rank=case.lora_rank) if case.lora_rank else None
    jobs = [replace(one, adapter=adapter) for one in JOBS.values()]
    outputs = dict(zip(JOBS, generate(runner, jobs)[0], strict=True))
    # Longer than the original contexts of the scaled rotary tables.
    logits = all_logits(
        runner, PROMPT + PROMPT[:22], adapter_handle=loaded(runner, adapter) if adapter else 0
    )
    return {
        "greedy": spell(outputs["greedy"]),
        "sampled": spell(outputs["sampled"]),
        "jobs": _digest(json.dumps(outputs).encode()),
        "logits": _digest(logits.numpy().tobytes()),
    }


def recorded():
    return json.loads(GOLDEN.read_text())


def _digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def _record_new_cases():
    golden = recorded() if GOLDEN.exists() else {}
    for name in CASES:
        if name not in golden:
            with tempfile.TemporaryDirectory() as folder:
                golden[name] = bits_of(name, Path(folder), "cpu-portable")
    GOLDEN.write_text(json.dumps(golden, indent=1) + "\n")


if __name__ == "__main__":
    _record_new_cases()
