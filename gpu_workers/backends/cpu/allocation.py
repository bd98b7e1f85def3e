"""Zeroed memory that costs nothing until it is touched."""

import mmap
from contextlib import suppress

import torch

HUGE_PAGE_BYTES = 2 << 20


def lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """In pages of its own, which are huge where the system offers that."""
    size = torch.Size(shape).numel() * dtype.itemsize
    alignment = HUGE_PAGE_BYTES if size >= HUGE_PAGE_BYTES else mmap.PAGESIZE
    memory = mmap.mmap(-1, size + alignment, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if size >= HUGE_PAGE_BYTES:
        with suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    reserved = torch.frombuffer(memory, dtype=torch.uint8)
    start = -reserved.data_ptr() % alignment
    return reserved[start : start + size].view(dtype).view(shape)
