"""One pool of the cache in files that outlive the process: its units, and an index of those that are final.

A unit is a block, a window block or a recurrent state. Its record in the index has its hash in the prefix
cache, and a checksum of that hash and its bytes. Records are never withdrawn, and are written in no
particular order: a unit that was since overwritten, half written or damaged just fails its checksum.
"""

import mmap
import os
from array import array
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from gpu_workers.backends.cpu.file_backing import FileBacking, open_private_file
from gpu_workers.kv_cache.block_pool import CachedBlocks

UNITS_SUFFIX = ".units"
# `sealed` counts units, from 1, and `last_used` counts steps. They decide only what is evicted first.
_RECORD = np.dtype([("hash", "V16"), ("checksum", "V16"), ("sealed", "i8"), ("last_used", "i8")])
# Sequences that take turns at the rows are not in every step.
_RECENT_STEPS = 8
# About a tenth of a second's work.
_IDLE_BYTES_PER_THREAD = 512 << 20


class PoolLayout(NamedTuple):
    # Each row holds this many whole units.
    rows: torch.Tensor
    units_per_row: int
    parts_of: Callable[[int], list[NDArray[Any]]]


class KeptPool:
    def __init__(self, stem: Path, layout: PoolLayout, num_units: int, fingerprint: str) -> None:
        self._layout = layout
        self._row_bytes = layout.rows[0].nbytes
        self._salt = f"{fingerprint} {stem.name} ".encode()
        self._backing = FileBacking(stem.with_suffix(UNITS_SUFFIX), layout.rows)
        self._index = _map_index(stem.with_suffix(".index"), num_units)
        self._last_used = self._index["last_used"]
        self._is_prepared = np.zeros(num_units, bool)
        self._num_sealed = self._num_steps = 0

    def adopt(self, threads: int) -> CachedBlocks:
        """The units whose checksums hold, in the order to evict them."""
        # A process that dies of what it finds here leaves its successor nothing to die of.
        records = self._index.copy()
        self._index.view(np.uint8)[:] = 0
        # A damaged index must not make it take memory for units that were never used.
        candidates = np.fromiter(filter(self._has_data, self._worth_verifying(records, threads)), np.intp)
        for unit in candidates.tolist():
            self._backing.prepare(*self._row_of(unit))

        def verify(units: NDArray[np.intp]) -> list[int]:
            return [
                unit
                for unit in units.tolist()
                if self._checksum(unit, bytes(records["hash"][unit])) == bytes(records["checksum"][unit])
            ]

        with ThreadPoolExecutor(threads) as pool:
            whole = [unit for part in pool.map(verify, np.array_split(candidates, threads)) for unit in part]
        # A prefix is of use only from its start, so its end is evicted first.
        order = np.lexsort((~records["sealed"][whole], records["last_used"][whole]))
        units = np.array(whole, np.intp)[order]
        self._num_sealed = len(units)
        # Renumbered, since damage can make a count too large to go on from.
        ages, records["last_used"][units] = np.unique(records["last_used"][units], return_inverse=True)
        self._num_steps = len(ages)
        records["sealed"][units] = np.arange(len(units), 0, -1)
        self._index[units] = records[units]
        self._is_prepared[units] = True
        return [(unit, bytes(records["hash"][unit])) for unit in units.tolist()]

    def use(self, *tables: "array[int]") -> None:
        """Before a step that touches these units."""
        self._num_steps += 1
        for table in filter(None, tables):
            units = np.frombuffer(table, np.int32).astype(np.intp)
            self._last_used[units] = self._num_steps
            is_prepared = self._is_prepared[units]
            if not is_prepared.all():
                for unit in set(units[~is_prepared].tolist()):
                    self._prepare(unit)

    def seal(self, cached: Iterable[tuple[int, bytes]]) -> None:
        for unit, unit_hash in cached:
            self._num_sealed += 1
            self._index[unit] = unit_hash, self._checksum(unit, unit_hash), self._num_sealed, self._num_steps

    def _worth_verifying(self, records: NDArray[Any], threads: int) -> list[int]:
        """Those that were in use, and then as much of the idle prefix cache as does not hold streams up."""
        sealed = np.flatnonzero(records["sealed"])
        last_used = records["last_used"][sealed]
        num_in_use = np.count_nonzero(last_used > last_used.max(initial=0) - _RECENT_STEPS)
        num_idle = _IDLE_BYTES_PER_THREAD * threads * self._layout.units_per_row // max(1, self._row_bytes)
        newest_first = sealed[np.lexsort((records["sealed"][sealed], ~last_used))]
        return sorted(newest_first[: num_in_use + num_idle].tolist())

    def _prepare(self, unit: int) -> None:
        self._is_prepared[unit] = True
        start, end = self._row_of(unit)
        self._backing.prepare(start, end)
        if start < self._backing.inherited_bytes:
            # Attention multiplies unused slots by zero, so they must not hold a NaN.
            for part in self._layout.parts_of(unit):
                part[...] = 0

    def _row_of(self, unit: int) -> tuple[int, int]:
        """Its start and end in the file."""
        start = unit // self._layout.units_per_row * self._row_bytes
        return start, start + self._row_bytes

    def _has_data(self, unit: int) -> bool:
        # A rank with no KV head has units of no size.
        return not self._row_bytes or self._backing.has_data(*self._row_of(unit))

    def _checksum(self, unit: int, unit_hash: bytes) -> bytes:
        checksum = xxhash.xxh3_128(self._salt + unit_hash)
        for part in self._layout.parts_of(unit):
            checksum.update(np.ascontiguousarray(part).data)
        return checksum.digest()


def _map_index(path: Path, num_units: int) -> NDArray[Any]:
    descriptor, size = open_private_file(path), num_units * _RECORD.itemsize
    try:
        os.ftruncate(descriptor, size)
        os.posix_fallocate(descriptor, 0, size)
        return np.frombuffer(mmap.mmap(descriptor, size), _RECORD)
    finally:
        os.close(descriptor)
