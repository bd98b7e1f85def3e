"""Prefill and decode speeds of a Gated DeltaNet hybrid, beside its twin with only attention.

python -m benchmarks.hybrid [--rounds 3]

The weights are random, in the shape of Qwen3.5-0.8B. The two take turns on the engine alone, and medians
are reported.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
import transformers

from gpu_workers.loading import load_model
from gpu_workers.model_runner import ModelRunner
from tests.support.checkpoints import save
from tokenline.protocol.request import Job, SamplingParams
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.settings import Settings

SHAPE = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
MODELS = {"hybrid": SHAPE, "attention only": SHAPE | {"layer_types": ["full_attention"] * 24}}
# Streams, and each one's prompt tokens.
CASES = [(1, 128), (1, 4096), (16, 32)]
DECODE_STEPS = 32


def load_random_model(folder: Path, shape: dict[str, object]) -> ModelRunner:
    config = transformers.AutoConfig.for_model("qwen3_5_text", **shape)
    save(folder, transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16))
    settings = Settings(model=str(folder), kv_cache_tokens=8192, speculate=0, max_prefill_tokens=512)
    return load_model(ModelFiles(settings.model), settings)


def measure(runner: ModelRunner, num_streams: int, prompt_tokens: int) -> dict[str, float]:
    """In tokens a second."""
    engine = runner.make_engine()
    for stream in range(num_streams):
        prompt = tuple(random.choices(range(10_000), k=prompt_tokens))
        engine.add(str(stream), Job((prompt,), (4 * DECODE_STEPS,), SamplingParams(temperature=0)))
    start, decoding = time.perf_counter(), set[str]()
    while len(decoding) < num_streams:
        decoding |= {token.attempt for token in engine.step().tokens}
    prefilled = time.perf_counter()
    num_decoded = sum(len(engine.step().tokens) for _ in range(DECODE_STEPS))
    return {
        "prefill": num_streams * prompt_tokens / (prefilled - start),
        "decode": num_decoded / (time.perf_counter() - prefilled),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, speeds = parser.parse_args().rounds, defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        runners = {name: load_random_model(Path(folder, name), shape) for name, shape in MODELS.items()}
    for num_streams, prompt_tokens in CASES * rounds:
        for name, runner in runners.items():
            for phase, speed in measure(runner, num_streams, prompt_tokens).items():
                speeds[f"{name}, {num_streams} x {prompt_tokens} tokens, {phase}"].append(speed)
    print(json.dumps({case: round(statistics.median(runs), 1) for case, runs in speeds.items()}, indent=1))


if __name__ == "__main__":
    main()
