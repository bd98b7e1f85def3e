"""Runs a model on the native kernels. A step replays a recording, so it runs no model code in Python."""

from importlib import import_module
from typing import Any

import torch

from gpu_workers.backends.cpu.packing import STRIP_COLUMNS, PackedProjection, Packer, round_up
from gpu_workers.backends.cpu.recorder import Buffer, Recorder, zeros
from gpu_workers.backends.interface import CPU, CacheShape, Capacity, Forward, Pace, Projection
from gpu_workers.batch import Batch, Draw, Pick
from gpu_workers.block_pool import BLOCK_TOKENS, blocks_for
from gpu_workers.group.collectives import Group

_BLOCKS_PER_GROUP = 16


def kernels(path: str) -> Any:
    return import_module(f"gpu_workers.backends.cpu._{path}")


def available_paths() -> list[str]:
    """The paths that were built and that this processor can run, fastest first."""
    try:
        paths: list[str] = kernels("portable").supported_paths()
    except ImportError:
        return []
    try:
        kernels("avx512_emulated")
    except ImportError:
        return paths
    return [*paths, "avx512_emulated"]


class CpuBackend:
    deterministic = True
    device = CPU

    def __init__(self, path: str, threads: int, int8: bool) -> None:
        # PyTorch only loads weights here; its idle threads would spin against ours.
        torch.set_num_threads(1)
        self.name = f"cpu-{path}"
        self.dtype = torch.int8 if int8 else torch.bfloat16
        self.pace = Pace.of_processor(threads, spare_rows=24 if path == "avx512" else 12)
        self.weight_bytes = 0
        self._kernels = kernels(path)
        self._pool = self._kernels.ThreadPool(threads)
        self._packer = Packer(self.dtype)
        self._widest_input = 0

    def pack(self, projection: Projection) -> PackedProjection:
        packed = self._packer.pack(projection)
        self.weight_bytes += packed.words.nbytes + (0 if packed.scales is None else packed.scales.nbytes)
        self._widest_input = max(self._widest_input, packed.inputs)
        return packed

    def block_bytes(self, shape: CacheShape) -> int:
        head_size = round_up(shape.head_size, STRIP_COLUMNS)
        return 2 * shape.layers * shape.kv_heads * head_size * BLOCK_TOKENS * torch.bfloat16.itemsize

    def warm_up(self, forward: Forward, shape: CacheShape, capacity: Capacity, group: Group) -> None:
        """Activations are small beside the half of memory that the cache leaves."""

    def prepare(self, forward: Forward, shape: CacheShape, capacity: Capacity, group: Group) -> "CpuExecutor":
        if group.size > 1 and (memory := group.share_memory(self._exchange_bytes(capacity, group))):
            group.exchange = self._kernels.Exchange(memoryview(memory), group.size, group.step_timeout)
        groups = round_up(capacity.blocks, _BLOCKS_PER_GROUP) // _BLOCKS_PER_GROUP
        head_words = round_up(shape.head_size, STRIP_COLUMNS) * BLOCK_TOKENS
        cache = zeros((groups, shape.layers, shape.kv_heads, _BLOCKS_PER_GROUP, head_words), torch.int32)
        recorder = Recorder(self._kernels, self._pool, cache.flatten(2), capacity, group)
        return CpuExecutor(self._kernels, self._pool, cache, recorder, forward(recorder))

    def _exchange_bytes(self, capacity: Capacity, group: Group) -> int:
        """Twice the largest gather or batch. Like the cache, it costs only what is used."""
        activations = capacity.rows * self._widest_input * group.size
        batch = capacity.rows * (blocks_for(capacity.positions) + 16)
        return 2 * 4 * (max(activations, capacity.output_rows * capacity.vocabulary, batch) + 1024)


class CpuExecutor:
    def __init__(
        self, native: Any, pool: Any, cache: torch.Tensor, recorder: Recorder, logits: Buffer
    ) -> None:
        self._native = native
        self._pool = pool
        self._cache = cache.numpy()
        self._recorder = recorder
        self._logits = logits
        self._output_rows = 0

    def forward(self, batch: Batch) -> None:
        for source, target in batch.block_copies():
            self._block(target)[:] = self._block(source)
        for segment in self._recorder.segments:
            segment(batch)
        self._output_rows = len(batch.output_rows)

    def _block(self, block: int) -> Any:
        return self._cache[block // _BLOCKS_PER_GROUP, :, :, block % _BLOCKS_PER_GROUP]

    def logits(self) -> torch.Tensor:
        return self._logits.values[: self._output_rows, : self._logits.width]

    def sample(self, draws: list[Draw]) -> list[Pick]:
        picks: list[Pick] = self._native.sample(self._pool, self._logits.native, draws)
        return picks
