"""How much memory this process may still take, and what to say when that is too little."""

import ctypes
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from tokenline.errors import NotEnoughMemory
from tokenline.runtime.cgroups import enclosing_cgroups
from tokenline.runtime.settings import Settings

_CPU_ADVICE = (
    "Try a smaller model, fewer --workers, a higher memory limit, "
    "or --tensor-parallel with ranks on several hosts."
)
_GPU_ADVICE = (
    "Try a smaller model, --tensor-parallel over more GPUs, a lower --max-batch-tokens or --max-batch-size, "
    "another --gpu-memory-fraction, or stopping other programs that use this GPU."
)


class _CgroupFiles(NamedTuple):
    limit: str
    usage: str
    # The lines of memory.stat for page cache that the kernel can drop.
    reclaimable: tuple[str, str]


_CGROUP_FILES_BY_VERSION = {
    1: _CgroupFiles(
        "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")
    ),
    2: _CgroupFiles("memory.max", "memory.current", ("inactive_file", "active_file")),
}


def format_size(num_bytes: float) -> str:
    return f"{num_bytes / 1e9:.1f} GB" if num_bytes >= 1e9 else f"{num_bytes / 1e6:.0f} MB"


def available_bytes(root: Path = Path("/")) -> int:
    """The least of what the machine has free and what each enclosing cgroup still allows.

    The page cache counts as free, and so do weights that are mapped from a file.
    """
    try:
        machine = _read_counters(root / "proc/meminfo")["MemAvailable:"] * 1024
    except KeyError:
        machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    return max(0, min([machine, *_cgroup_headroom(root)]))


def available_gpu_bytes(settings: Settings) -> int:
    free, total = torch.cuda.mem_get_info()
    kept_free = (1 - settings.gpu_memory_fraction) * total
    return max(0, int(free - kept_free))


def check_weights_fit(
    weight_bytes: int, device: torch.device, settings: Settings, mapped_by_others: int = 0
) -> None:
    if device.type == "cuda":
        available, kind, advice = available_gpu_bytes(settings), "GPU memory", _GPU_ADVICE
    else:
        available, kind, advice = max(0, available_bytes() - mapped_by_others), "memory", _CPU_ADVICE
        if any(settings.kv_cache_dir.glob("tokenline-*")):
            advice += f" Even dead workers' caches in {settings.kv_cache_dir}/tokenline-* hold memory."
    if weight_bytes > available:
        raise NotEnoughMemory(
            f"{settings.model} needs {format_size(weight_bytes)} for its weights, and "
            f"{format_size(available)} of {kind} is available. {advice}"
        )


def release_freed_memory() -> None:
    """glibc keeps what loading freed, which can be half as much as the weights. Other libraries lack this."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def out_of_gpu_memory() -> NotEnoughMemory:
    free, total = torch.cuda.mem_get_info()
    return NotEnoughMemory(
        f"The GPU ran out of memory at start-up. Of its {format_size(total)}, this rank holds "
        f"{format_size(torch.cuda.memory_reserved())} and {format_size(free)} is free. {_GPU_ADVICE}"
    )


def _cgroup_headroom(root: Path) -> list[int]:
    headroom = []
    for cgroup in enclosing_cgroups("memory", root):
        files = _CGROUP_FILES_BY_VERSION[cgroup.version]
        # A level may be hidden by the container, or say "max".
        with suppress(OSError, ValueError):
            statistics = _read_counters(cgroup.folder / "memory.stat")
            own_limit = int((cgroup.folder / files.limit).read_text())
            # Version 1 also tells of the limits on hidden levels above.
            limit = min(own_limit, statistics.get("hierarchical_memory_limit", own_limit))
            page_cache = sum(statistics.get(line, 0) for line in files.reclaimable)
            used = int((cgroup.folder / files.usage).read_text()) - page_cache
            headroom.append(limit - used)
    return headroom


def _read_counters(path: Path) -> dict[str, int]:
    try:
        lines = path.read_text().splitlines()
    except OSError:
        return {}
    return {words[0]: int(words[1]) for words in map(str.split, lines)}
