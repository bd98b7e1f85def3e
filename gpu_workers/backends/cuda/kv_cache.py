"""The keys, values and recurrent states of all layers, in one tensor for each kind of unit."""

import math
from array import array
from itertools import accumulate, chain

import torch
from triton import cdiv

from gpu_workers.backends.cuda.kernels.copies import COPY_TILE, copy_units
from gpu_workers.backends.cuda.tilings import NO_FUSION
from gpu_workers.backends.cuda.transfers import host_buffer, upload
from gpu_workers.backends.interface import BatchLimits
from gpu_workers.batch import Batch
from gpu_workers.kv_cache.spec import BLOCK_SIZE, KVCacheSpec

# In numbers. Triton compiles a kernel again for an address that is not aligned.
_ALIGNMENT = 64


class _Pool:
    """Blocks, window blocks or states. A unit has a part in each layer, and one launch copies them all."""

    def __init__(
        self, shapes: list[tuple[int, ...]], num_units: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._unit_sizes = [math.prod(shape) for shape in shapes]
        sizes = (cdiv(size * num_units, _ALIGNMENT) * _ALIGNMENT for size in self._unit_sizes)
        *starts, end = accumulate(sizes, initial=0)
        self._values = torch.empty(end, dtype=dtype, device=device)
        self._layout = torch.tensor(list(zip(starts, self._unit_sizes, strict=True)), dtype=torch.int64).to(
            device
        )
        self.parts = [
            self._values[start : start + size * num_units].view(num_units, *shape)
            for start, size, shape in zip(starts, self._unit_sizes, shapes, strict=True)
        ]

    def copy(self, copies: "array[int]") -> None:
        """Sources and targets alternate."""
        if not self._values.numel():
            return
        host = host_buffer(len(copies), self._values.device)
        host.numpy()[:] = copies
        copy_units[cdiv(max(self._unit_sizes), COPY_TILE), len(self.parts)](
            pool=self._values,
            parts=self._layout,
            copies=upload(host, self._values.device),
            num_copies=len(copies) // 2,
            **NO_FUSION,
        )


class CudaCache:
    def __init__(
        self, spec: KVCacheSpec, limits: BatchLimits, dtype: torch.dtype, device: torch.device
    ) -> None:
        def block_shapes(in_window_blocks: bool) -> list[tuple[int, ...]]:
            """Of each layer's keys, and then of its values."""
            layers = [layer for layer in spec.layers if layer.in_window_blocks == in_window_blocks]
            return [(BLOCK_SIZE, layer.num_kv_heads, layer.head_dim) for layer in layers for _ in range(2)]

        self.dtype, self.device = dtype, device
        self._blocks = _Pool(block_shapes(False), limits.num_blocks, dtype, device)
        self._window_blocks = _Pool(block_shapes(True), limits.num_window_blocks, dtype, device)
        self._states = _Pool(list(spec.state_shapes), limits.num_state_slots, torch.float32, device)
        parts = {False: iter(self._blocks.parts), True: iter(self._window_blocks.parts)}
        # Keys and values, each [block, token, KV head, dimension].
        self.layers = [
            (next(parts[one.in_window_blocks]), next(parts[one.in_window_blocks])) for one in spec.layers
        ]
        self.states = self._states.parts

    def run_copies(self, batch: Batch) -> None:
        if batch.copy_sources:
            self._blocks.copy(array("i", chain.from_iterable(batch.blocks_to_copy())))
        if batch.window_copies:
            self._window_blocks.copy(batch.window_copies)
        if batch.state_copies:
            self._states.copy(batch.state_copies)

    def warm_up(self) -> None:
        for pool in self._blocks, self._window_blocks, self._states:
            pool.copy(array("i", [0, 0]))
