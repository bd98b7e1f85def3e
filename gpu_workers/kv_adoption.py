"""Has a worker's ranks take over the KV cache of a dead worker, and keep theirs for a successor."""

import logging
import sys
from contextlib import suppress
from typing import NamedTuple

from gpu_workers.backends.cpu.cache import CpuCache
from gpu_workers.backends.cpu.file_backing import RESERVED_BYTES, free_bytes, is_memory_backed
from gpu_workers.backends.cpu.kept_pool import UNITS_SUFFIX
from gpu_workers.distributed.group import TensorParallelGroup
from gpu_workers.kv_cache.block_pool import AdoptedBlocks, CachedBlocks
from gpu_workers.memory import format_size
from tokenline.runtime.kv_folders import FolderName, KVFolders, new_cache_id

logger = logging.getLogger(__name__)

_STAT_BLOCK_BYTES = 512
_ADVICE = "Give it more room (in Docker, with --shm-size), or name another tmpfs with --kv-cache-dir."


class KeptCache(NamedTuple):
    # A successor that takes the cache over has the same id.
    id: str
    outlives_worker: bool
    adopted: AdoptedBlocks


def private_cache() -> KeptCache:
    return KeptCache(new_cache_id(), outlives_worker=False, adopted=AdoptedBlocks([], []))


class CacheAdoption:
    """Every rank makes one, then sizes its cache, and then calls `adopt`."""

    def __init__(self, folders: KVFolders, fingerprint: str, tp_group: TensorParallelGroup) -> None:
        self._folders = folders
        self._fingerprint = fingerprint
        self._tp_group = tp_group
        name = self._claim(None) if tp_group.rank == 0 else None
        self._cache_id: str = tp_group.all_gather_json(name.cache_id if name else new_cache_id())[0]
        if tp_group.rank > 0:
            name = self._claim(self._cache_id)
        self._folder = folders.path(name) if name else None
        self.inherited_bytes = self.inherited_resident_bytes = 0
        for path in self._folder.glob(f"*{UNITS_SUFFIX}") if self._folder else ():
            with suppress(OSError):
                self.inherited_bytes += path.stat().st_size
                self.inherited_resident_bytes += path.stat().st_blocks * _STAT_BLOCK_BYTES

    def adopt(self, cache: CpuCache, cache_bytes: int, threads: int) -> KeptCache:
        """A block is of use only if every rank has its part of it."""
        tp_group, own = self._tp_group, None
        with tp_group.waiting_for_slowest_rank():
            try:
                if self._folder and self._has_room(cache_bytes):
                    own = cache.keep_in(self._folder, f"{self._fingerprint} {tp_group.rank}", threads)
            except OSError as error:
                self._warn_private(f"cannot be used: {error.strerror or error}.")
        outlives_worker = all(tp_group.all_gather_json(own is not None))
        adopted = AdoptedBlocks(*map(self._on_every_rank, own or AdoptedBlocks([], [])))
        return KeptCache(self._cache_id, outlives_worker, adopted)

    def _claim(self, cache_id: str | None) -> FolderName | None:
        """Rank 0 chooses the id."""
        if sys.platform != "linux":
            self._warn_private("is used only on Linux.")
            return None
        try:
            self._folders.remove_abandoned(self._fingerprint)
            if cache_id is None:
                return self._folders.claim_for_rank_zero(self._fingerprint)
            return self._folders.claim(self._fingerprint, cache_id, self._tp_group.rank)
        except OSError as error:
            self._warn_private(f"cannot be used: {error.strerror or error}.")
            return None

    def _has_room(self, cache_bytes: int) -> bool:
        """For at least a part. The blocks that are used first are then the ones that are kept."""
        if not is_memory_backed(self._folders.root):
            logger.warning(
                "--kv-cache-dir %s is not a tmpfs, so the KV cache of users' prompts is written to its disk, "
                "which also slows the worker down.",
                self._folders.root,
            )
        free = free_bytes(self._folders.root)
        room = max(0, free - RESERVED_BYTES) + self.inherited_resident_bytes
        if room <= 0:
            self._warn_private(f"has only {format_size(free)} free. {_ADVICE}")
        elif room < cache_bytes:
            logger.warning(
                "%s has room for %s of the KV cache's %s. The rest will be in private memory, and be "
                "computed again after a crash. %s",
                self._folders.root,
                format_size(room),
                format_size(cache_bytes),
                _ADVICE,
            )
        return room > 0

    def _warn_private(self, reason: str) -> None:
        logger.warning(
            "The KV cache is in private memory, so a successor will prefill everything again: %s %s",
            self._folders.root,
            reason,
        )

    def _on_every_rank(self, own: CachedBlocks) -> CachedBlocks:
        if self._tp_group.size == 1:
            return own
        names = [f"{block} {block_hash.hex()}" for block, block_hash in own]
        common = set(names).intersection(*self._tp_group.all_gather_json(names))
        return [entry for entry, name in zip(own, names, strict=True) if name in common]
