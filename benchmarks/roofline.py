"""The most tokens a second that a machine could give on each workload.

python -m benchmarks.roofline --ceilings GB_PER_S GFLOP_PER_S BYTE_GOP_PER_S FILE.gguf

The ceilings are those of benchmarks/ceilings.cpp.
"""

import argparse
from dataclasses import dataclass

from gpu_workers.models.architecture import Architecture
from gpu_workers.models.registry import describe
from tokenline.bench.workloads import WORKLOADS, Workload
from tokenline.runtime.model_files import ModelFiles


@dataclass(frozen=True)
class Ceilings:
    bytes_per_s: float
    attention_flops_per_s: float
    matmul_flops_per_s: float


def limit(model: Architecture, load: Workload, ceilings: Ceilings, weight_bytes: int | None = None) -> float:
    """Prefill is at peak, and a decode step bound by its bytes or arithmetic. Weights default to bf16."""
    weights = model.num_active_parameters + model.vocab_size * model.hidden_size
    flops_per_key = sum(4 * layer.num_heads * layer.head_dim for layer in model.attention_layers)
    bytes_per_key = sum(4 * layer.num_kv_heads * layer.head_dim for layer in model.attention_layers)

    def arithmetic(num_weights: int, num_keys: float) -> float:
        attention = flops_per_key * num_keys / ceilings.attention_flops_per_s
        return 2 * num_weights / ceilings.matmul_flops_per_s + attention

    def prefill(start: int, tokens: int) -> float:
        return tokens * arithmetic(model.num_active_parameters, start + tokens / 2)

    seconds = prefill(0, load.shared_tokens) + load.requests * prefill(load.shared_tokens, load.prompt_tokens)
    unshared = load.prompt_tokens + load.reply_tokens / 2
    cache_bytes = bytes_per_key * (load.shared_tokens + load.clients * unshared)
    reading = ((weight_bytes or 2 * weights) + cache_bytes) / ceilings.bytes_per_s
    step = max(reading, load.clients * arithmetic(weights, load.shared_tokens + unshared))
    seconds += load.requests / load.clients * load.reply_tokens * step
    return load.requests * load.reply_tokens / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "file", help="of a dense model whose head is its embedding, so that a step reads all of it"
    )
    parser.add_argument("--ceilings", type=float, nargs=3, required=True)
    flags = parser.parse_args()
    files, ceilings = ModelFiles(flags.file), Ceilings(*(1e9 * ceiling for ceiling in flags.ceilings))
    model, size = describe(files.config), sum(path.stat().st_size for path in files.weights())
    print({name: round(limit(model, load, ceilings, size), 1) for name, load in WORKLOADS.items()})


if __name__ == "__main__":
    main()
