"""Puts a memory-backed file behind private memory, an extent at a time, just before each is first used.

Touching a mapped page that a full tmpfs cannot supply ends the process with SIGBUS. So an extent's space is
allocated before it is mapped, and an extent that finds none stays private.
"""

import ctypes
import logging
import mmap
import os
from pathlib import Path

import torch

from gpu_workers.backends.cpu.allocation import HUGE_PAGE_BYTES
from gpu_workers.backends.cpu.panels import round_up

logger = logging.getLogger(__name__)

# Left to other users of the folder. It is all of a default container's /dev/shm.
RESERVED_BYTES = 64 << 20
# Linux's values, which Python's mmap lacks.
_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25
_TMPFS_MAGIC = 0x01021994

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def open_private_file(path: Path) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)


def free_bytes(path_or_descriptor: Path | int) -> int:
    status = os.statvfs(path_or_descriptor)
    # A tmpfs with no limit has no blocks.
    return status.f_bavail * status.f_frsize if status.f_blocks else 1 << 62


def is_memory_backed(folder: Path) -> bool:
    # Python has no statfs. The type is the first field of its result.
    status = (ctypes.c_long * 32)()
    return _libc.statfs(bytes(folder), status) == 0 and status[0] == _TMPFS_MAGIC


class FileBacking:
    def __init__(self, path: Path, memory: torch.Tensor) -> None:
        """`memory` is from `lazy_zeros`, and unused so far."""
        self._path = path
        self._memory = memory
        self._size = round_up(memory.nbytes, mmap.PAGESIZE)
        self._descriptor = open_private_file(path)
        # Up to here the file may hold what a dead process wrote.
        self.inherited_bytes = os.fstat(self._descriptor).st_size
        os.ftruncate(self._descriptor, self._size)
        self._settled_extents: set[int] = set()
        self._has_warned = False

    def prepare(self, start: int, end: int) -> None:
        """Call before these bytes are first touched."""
        for offset in range(start - start % HUGE_PAGE_BYTES, end, HUGE_PAGE_BYTES):
            if offset not in self._settled_extents:
                self._settled_extents.add(offset)
                self._back(offset, min(HUGE_PAGE_BYTES, self._size - offset))

    def has_data(self, start: int, end: int) -> bool:
        """False if the file has only a hole there."""
        try:
            return os.lseek(self._descriptor, start, os.SEEK_DATA) < end
        except OSError:
            return False

    def _back(self, offset: int, length: int) -> None:
        address = self._memory.data_ptr() + offset
        try:
            is_short = free_bytes(self._descriptor) < RESERVED_BYTES + length
            if is_short and not self.has_data(offset, offset + length):
                raise OSError(0, "It is nearly full")
            # One page is enough to collapse into a huge page, which is quicker than allocating them all.
            os.posix_fallocate(self._descriptor, offset, mmap.PAGESIZE)
            _map_at(address, length, mmap.MAP_SHARED, self._descriptor, offset)
            # Few systems give a tmpfs huge pages unasked, and attention is slower without them.
            if length < HUGE_PAGE_BYTES or _libc.madvise(address, length, _MADV_COLLAPSE):
                os.posix_fallocate(self._descriptor, offset, length)
        except OSError as error:
            _map_at(address, length, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
            if not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "Part of the KV cache is in private memory, and would be computed again after a crash. "
                    "%s cannot hold it: %s.",
                    self._path.parents[1],
                    error.strerror,
                )


def _map_at(address: int, length: int, flags: int, descriptor: int, offset: int) -> None:
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    if _libc.mmap(address, length, protection, flags | _MAP_FIXED, descriptor, offset) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
