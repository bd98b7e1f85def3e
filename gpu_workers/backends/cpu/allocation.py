"""Zeroed memory that costs nothing until it is touched."""

import mmap
from contextlib import suppress

import torch

_HUGE_PAGE_BYTES = 2 << 20


def lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """In huge pages, where the system offers them."""
    count = torch.Size(shape).numel()
    size = max(count, 1) * dtype.itemsize
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if size >= _HUGE_PAGE_BYTES:
        with suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype)[:count].view(shape)
