"""The KV cache and recurrent states, laid out as native/kv_cache.h and recurrent.h describe."""

from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gpu_workers.backends.cpu.allocation import lazy_zeros
from gpu_workers.backends.cpu.kept_pool import KeptPool, PoolLayout
from gpu_workers.backends.cpu.panels import STRIP_COLUMNS, round_up
from gpu_workers.backends.interface import BatchLimits
from gpu_workers.batch import Batch, unpack_sealed
from gpu_workers.kv_cache.block_pool import AdoptedBlocks
from gpu_workers.kv_cache.spec import BLOCK_SIZE, CacheBytes, KVCacheSpec, LayerCacheSpec

# As kBlocksPerSlab and kStateStripColumns.
_BLOCKS_PER_SLAB = 16
STATE_STRIP_COLUMNS = 32


def cache_bytes(spec: KVCacheSpec) -> CacheBytes:
    def block_bytes(in_window_blocks: bool) -> int:
        layers = [layer for layer in spec.layers if layer.in_window_blocks == in_window_blocks]
        return sum(layer.num_kv_heads * _words_per_head(layer) for layer in layers) * torch.int32.itemsize

    return CacheBytes(
        block_bytes(False), block_bytes(True), sum(_state_floats(spec)) * torch.float32.itemsize
    )


def _words_per_head(layer: LayerCacheSpec) -> int:
    """In one block. A word is two bf16 values, so there is one for each dimension of a key and its value."""
    return round_up(layer.head_dim, STRIP_COLUMNS) * BLOCK_SIZE


def _state_floats(spec: KVCacheSpec) -> list[int]:
    return [rows * round_up(columns, STATE_STRIP_COLUMNS) for rows, columns in spec.state_shapes]


class _Slabs:
    """The blocks of some of the layers."""

    def __init__(self, layers: dict[int, LayerCacheSpec], num_blocks: int) -> None:
        # Where each layer begins in a slab. Those with heads of one size lie together, for copying.
        self.offsets: dict[int, int] = {}
        runs, end = [], 0
        for head_words in sorted(set(map(_words_per_head, layers.values()))):
            start = end
            for index, layer in layers.items():
                if _words_per_head(layer) == head_words:
                    self.offsets[index] = end
                    end += layer.num_kv_heads * _BLOCKS_PER_SLAB * head_words
            runs.append((start, end, head_words))
        self.words = lazy_zeros(
            (round_up(num_blocks, _BLOCKS_PER_SLAB) // _BLOCKS_PER_SLAB, end), torch.int32
        )
        # Each is [slab, head, block in slab, word].
        self._runs = [
            self.words[:, start:end].unflatten(1, (-1, _BLOCKS_PER_SLAB, head_words)).numpy()
            for start, end, head_words in runs
            if start < end
        ]

    def parts_of(self, block: int) -> list[NDArray[np.int32]]:
        slab, place = divmod(block, _BLOCKS_PER_SLAB)
        return [run[slab, :, place] for run in self._runs]

    def copy_block(self, source: int, target: int) -> None:
        for source_part, target_part in zip(self.parts_of(source), self.parts_of(target), strict=True):
            target_part[...] = source_part

    def layout(self) -> PoolLayout:
        return PoolLayout(self.words, _BLOCKS_PER_SLAB, self.parts_of)


class CpuCache:
    def __init__(self, kernels: Any, spec: KVCacheSpec, limits: BatchLimits) -> None:
        self.spec = spec
        self._kernels = kernels
        layers = dict(enumerate(spec.layers))
        in_windows = {index: layer for index, layer in layers.items() if layer.in_window_blocks}
        others = {index: layer for index, layer in layers.items() if not layer.in_window_blocks}
        self._blocks = _Slabs(others, limits.num_blocks)
        self._window_blocks = _Slabs(in_windows, limits.num_window_blocks)
        self._state_offsets = list(accumulate(_state_floats(spec), initial=0))
        self._states = lazy_zeros((limits.num_state_slots, self._state_offsets[-1]), torch.float32)
        self._limits = limits
        self._kept_blocks: KeptPool | None = None
        self._kept_side_units: KeptPool | None = None

    def keep_in(self, folder: Path, fingerprint: str, threads: int) -> AdoptedBlocks:
        """Before the first step: moves into files there, and gives what they hold that can be trusted."""
        limits = self._limits
        blocks = KeptPool(folder / "blocks", self._blocks.layout(), limits.num_blocks, fingerprint)
        self._kept_blocks, side_units = blocks, None
        if num_side_units := min(limits.num_blocks, limits.num_window_blocks or limits.num_state_slots):
            states = self._states.numpy()
            layout = PoolLayout(self._states, 1, lambda slot: [states[slot]])
            if limits.num_window_blocks:
                layout = self._window_blocks.layout()
            side_units = self._kept_side_units = KeptPool(
                folder / "side", layout, num_side_units, fingerprint
            )
        return AdoptedBlocks(blocks.adopt(threads), side_units.adopt(threads) if side_units else [])

    def native_layer(self, index: int) -> Any:
        layer = self.spec.layers[index]
        slabs = self._window_blocks if layer.in_window_blocks else self._blocks
        return self._kernels.KvCache(slabs.words, slabs.offsets[index], layer.head_dim)

    def native_state(self, index: int) -> Any:
        return self._kernels.StateCache(self._states, self._state_offsets[index])

    def begin_step(self, batch: Batch) -> None:
        if self._kept_blocks:
            self._kept_blocks.use(batch.block_tables, batch.copy_targets)
        if self._kept_side_units:
            window_blocks = batch.window_tables, batch.window_copies
            self._kept_side_units.use(
                *window_blocks, batch.state_slots, batch.state_save_slots, batch.state_copies
            )
        self._run_copies(batch)

    def end_step(self, batch: Batch) -> None:
        if self._kept_blocks:
            self._kept_blocks.seal(unpack_sealed(batch.sealed_blocks))
        if self._kept_side_units:
            self._kept_side_units.seal(unpack_sealed(batch.sealed_side_units))

    def _run_copies(self, batch: Batch) -> None:
        for source, target in batch.blocks_to_copy():
            self._blocks.copy_block(source, target)
        for source, target in batch.window_blocks_to_copy():
            self._window_blocks.copy_block(source, target)
        for source, target in batch.states_to_copy():
            self._states[target] = self._states[source]
