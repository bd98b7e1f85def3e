"""Runs a model on the native kernels.

The model's Python code runs once, at start-up, and each operation that it calls is recorded
with its buffers. A step then replays the recording in one native call.
"""

import weakref
from collections import defaultdict
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch

from gpu_workers.backends.cpu.packing import (
    PANEL_COLUMNS,
    STRIP_COLUMNS,
    PackedProjection,
    Packer,
    pad_rows,
    round_up,
)
from gpu_workers.backends.interface import Attention, CacheShape, Capacity, Forward, Norm, Projection
from gpu_workers.batch import Batch, Draw, Pick
from gpu_workers.block_pool import BLOCK_TOKENS
from gpu_workers.memory import untouched_zeros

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
    dtype = torch.bfloat16

    def __init__(self, path: str, threads: int) -> None:
        # PyTorch only loads weights here; its idle threads would spin against ours.
        torch.set_num_threads(1)
        self.name = f"cpu-{path}"
        self.weight_bytes = 0
        self._kernels = kernels(path)
        self._pool = self._kernels.ThreadPool(threads)
        self._packer = Packer()

    def pack(self, projection: Projection) -> PackedProjection:
        packed = self._packer.pack(projection)
        self.weight_bytes += packed.words.nbytes
        return packed

    def block_bytes(self, shape: CacheShape) -> int:
        head_size = round_up(shape.head_size, STRIP_COLUMNS)
        return 2 * shape.layers * shape.kv_heads * head_size * BLOCK_TOKENS * self.dtype.itemsize

    def prepare(self, forward: Forward, shape: CacheShape, capacity: Capacity) -> "CpuExecutor":
        groups = round_up(capacity.blocks, _BLOCKS_PER_GROUP) // _BLOCKS_PER_GROUP
        layer_words = _BLOCKS_PER_GROUP * self.block_bytes(shape) // shape.layers // 4
        cache = _zeros((groups, shape.layers, layer_words), torch.int32)
        return CpuExecutor(self._kernels, self._pool, forward, cache, capacity)


def _zeros(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    count = torch.Size(shape).numel()
    return torch.frombuffer(untouched_zeros(max(count, 1) * dtype.itemsize), dtype=dtype)[:count].view(shape)


@dataclass(eq=False)
class Buffer:
    """Activations in a recording. Their memory is used again once the model drops them."""

    values: torch.Tensor
    width: int
    outputs_only: bool
    native: Any


class CpuExecutor:
    def __init__(
        self, native: Any, pool: Any, forward: Forward, cache: torch.Tensor, capacity: Capacity
    ) -> None:
        self._native = native
        self._pool = pool
        self._recorder = Recorder(native, pool, cache, capacity)
        self._logits: Buffer = forward(self._recorder)
        self._output_rows = 0

    def forward(self, batch: Batch) -> None:
        self._recorder.program.run(batch.tokens, batch.chunks, batch.block_tables, batch.output_rows)
        self._output_rows = len(batch.output_rows)

    def logits(self) -> torch.Tensor:
        return self._logits.values[: self._output_rows, : self._logits.width]

    def sample(self, draws: list[Draw]) -> list[Pick]:
        picks: list[Pick] = self._native.sample(self._pool, self._logits.native, draws)
        return picks


class Recorder:
    def __init__(self, native: Any, pool: Any, cache: torch.Tensor, capacity: Capacity) -> None:
        self.program = native.Program(
            pool,
            capacity.rows,
            capacity.output_rows,
            capacity.vocabulary,
            capacity.positions,
            capacity.blocks,
        )
        self._native = native
        self._cache = cache
        self._capacity = capacity
        self._spare: defaultdict[tuple[int, bool], list[torch.Tensor]] = defaultdict(list)
        # The program holds bare addresses into these.
        self._kept: list[object] = []

    def embed(
        self, table: PackedProjection, by_position: bool = False, residual: Buffer | None = None
    ) -> Buffer:
        output = self._buffer(table.inputs, outputs_only=False)
        self.program.embed(table.words, by_position, residual and residual.native, output.native)
        self._kept.append(table)
        return output

    def linear(self, rows: Buffer, weight: PackedProjection, residual: Buffer | None = None) -> Buffer:
        output = self._buffer(weight.outputs, rows.outputs_only)
        self.program.linear(
            rows.native,
            self._norm(weight.norm),
            weight.words,
            weight.bias,
            self._native.Activation[weight.activation],
            weight.gated,
            residual and residual.native,
            output.native,
        )
        self._kept.append(weight)
        return output

    def attention(self, rows: Buffer, attention: Attention) -> Buffer:
        output = self._buffer(attention.query_heads * attention.head_size, outputs_only=False)
        self.program.attention(
            rows.native,
            attention.query_heads,
            attention.kv_heads,
            attention.head_size,
            attention.window,
            attention.scale,
            self._norm(attention.query_norm),
            self._norm(attention.key_norm),
            attention.rotary,
            self._cache,
            attention.layer,
            output.native,
        )
        self._kept.append(attention)
        return output

    def select_outputs(self, rows: Buffer) -> Buffer:
        output = self._buffer(rows.width, outputs_only=True)
        self.program.select_outputs(rows.native, output.native)
        return output

    def _norm(self, norm: Norm | None) -> Any:
        if norm is None:
            return None
        scale = pad_rows(norm.scale, STRIP_COLUMNS)
        shift = None if norm.shift is None else pad_rows(norm.shift, STRIP_COLUMNS)
        self._kept += [scale, shift]
        return self._native.Norm(scale, shift, norm.epsilon, norm.centred)

    def _buffer(self, width: int, outputs_only: bool) -> Buffer:
        spare = self._spare[width, outputs_only]
        if not spare:
            rows = self._capacity.output_rows if outputs_only else self._capacity.rows
            # The extra line lets a vector be read from any column, and spreads rows over cache sets.
            spare.append(_zeros((rows, round_up(width, PANEL_COLUMNS) + STRIP_COLUMNS), torch.float32))
            self._kept.append(spare[0])
        values = spare.pop()
        buffer = Buffer(values, width, outputs_only, self._native.Matrix(values, width, outputs_only))
        weakref.finalize(buffer, spare.append, values)
        return buffer
