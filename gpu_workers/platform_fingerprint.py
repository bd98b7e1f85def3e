"""Fingerprints what can change a worker's bits from one host to another, though its numerics are the same."""

from importlib.metadata import version

import torch

from gpu_workers.backends.interface import LoadedWeights
from gpu_workers.distributed.group import TensorParallelGroup
from tokenline.runtime.fingerprints import fingerprint_of


def platform_fingerprint(weights: LoadedWeights, tp_group: TensorParallelGroup) -> str:
    """The same for any number of ranks that are alike. Empty for the CPU kernels, which call no library."""
    if weights.backend.startswith("cpu-"):
        return ""
    on_gpu = weights.device.type == "cuda"
    processor = (
        torch.cuda.get_device_name(weights.device) if on_gpu else torch.backends.cpu.get_cpu_capability()
    )
    parts = [processor, torch.__version__]
    if weights.backend == "transformers":
        parts.append(version("transformers"))
    by_rank = tp_group.all_gather_json(fingerprint_of(parts))
    # Among unlike ranks, it matters which one computes each column.
    return fingerprint_of(by_rank if len(set(by_rank)) > 1 else by_rank[:1])
