"""Chooses between float32 and bf16."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch.nn.utils import parametrize

from gpu_workers import memory
from tokenline.runtime.cgroups import enclosing_cgroups

logger = logging.getLogger(__name__)

_BF16_INSTRUCTIONS = ("amx_bf16", "avx512_bf16", "bf16")
_LIMIT_FILES_BY_CGROUP_VERSION = {1: "memory.limit_in_bytes", 2: "memory.max"}


def has_bf16_instructions() -> bool:
    """Without them, PyTorch's bf16 matmuls are several times slower for a prompt, and no faster after it."""
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in _BF16_INSTRUCTIONS)


def total_memory() -> int:
    """Unlike the memory that is free, this is the same at every start."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for cgroup in enclosing_cgroups("memory", Path("/")):
        # A level may be hidden by the container, or say "max".
        with suppress(OSError, ValueError):
            limits.append(int((cgroup.folder / _LIMIT_FILES_BY_CGROUP_VERSION[cgroup.version]).read_text()))
    return min(limits)


def choose_dtype(num_parameters: int, num_workers: int) -> torch.dtype:
    float32_bytes = num_parameters * torch.float32.itemsize
    if has_bf16_instructions() or num_workers * float32_bytes > total_memory() // 2:
        return torch.bfloat16
    if float32_bytes > memory.available_bytes():
        logger.warning("Too little memory is free for float32, which this machine would otherwise use.")
        return torch.bfloat16
    return torch.float32


@contextmanager
def computing_in_float32(model: torch.nn.Module) -> Iterator[None]:
    """Widens each weight as it is used, so that the model is never held in float32."""
    weights = [
        (module, name)
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False)
        if weight.dtype == torch.bfloat16
    ]
    for module, name in weights:
        parametrize.register_parametrization(module, name, _ToFloat32(), unsafe=True)
    try:
        yield
    finally:
        for module, name in weights:
            parametrize.remove_parametrizations(module, name, leave_parametrized=False)


class _ToFloat32(torch.nn.Module):
    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.float()
