"""Runs a model's Python code once, and records each operation with its buffers for replay."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from gpu_workers.backends.cpu.packing import (
    PANEL_COLUMNS,
    STRIP_COLUMNS,
    PackedProjection,
    pad_rows,
    round_up,
)
from gpu_workers.backends.interface import Attention, Capacity, Norm
from gpu_workers.batch import Batch
from gpu_workers.group.collectives import Group
from gpu_workers.memory import untouched_zeros


def zeros(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    count = torch.Size(shape).numel()
    return torch.frombuffer(untouched_zeros(max(count, 1) * dtype.itemsize), dtype=dtype)[:count].view(shape)


@dataclass(eq=False)
class Buffer:
    """Activations in a recording. Their memory is used again once the model drops them."""

    values: torch.Tensor
    width: int
    outputs_only: bool
    native: Any


class Recorder:
    """`segments` is the recording: one native call, unless gathers have to go over the network."""

    def __init__(self, native: Any, pool: Any, cache: torch.Tensor, capacity: Capacity, group: Group) -> None:
        self.segments: list[Callable[[Batch], None]] = []
        self._native = native
        self._pool = pool
        self._cache = cache
        self._capacity = capacity
        self._group = group
        self._open_program: Any = None
        self._spare: defaultdict[tuple[int, bool], list[torch.Tensor]] = defaultdict(list)
        # Programs hold bare addresses into these.
        self._kept: list[object] = []

    def _program(self) -> Any:
        if self._open_program is None:
            most = self._capacity
            program = self._open_program = self._native.Program(
                self._pool, most.rows, most.output_rows, most.vocabulary, most.positions, most.blocks
            )
            self.segments.append(lambda b: program.run(b.tokens, b.chunks, b.block_tables, b.output_rows))
        return self._open_program

    def embed(
        self, table: PackedProjection, held: range, by_position: bool = False, residual: Buffer | None = None
    ) -> Buffer:
        output = self._buffer(table.inputs, outputs_only=False)
        added = residual and residual.native
        self._program().embed(
            table.words, table.scales, held.start, len(held), by_position, added, output.native
        )
        self._kept.append(table)
        return output

    def columns(self, rows: Buffer, wanted: range, residual: Buffer | None = None) -> Buffer:
        output = self._buffer(len(wanted), rows.outputs_only)
        self._program().columns(rows.native, wanted.start, residual and residual.native, output.native)
        return output

    def gather(self, rows: Buffer, shares: list[range]) -> Buffer:
        output, group = self._buffer(shares[-1].stop, rows.outputs_only), self._group
        if group.exchange is not None:
            self._program().gather(group.exchange, rows.native, shares[group.rank].start, output.native)
            return output
        source, target = rows.values[:, : rows.width], output.values[:, : output.width]
        outputs_only = rows.outputs_only

        def over_the_network(batch: Batch) -> None:
            count = len(batch.output_rows if outputs_only else batch.tokens)
            target[:count] = group.gather(source[:count], shares)

        self.segments.append(over_the_network)
        self._open_program = None
        return output

    def linear(self, rows: Buffer, weight: PackedProjection, residual: Buffer | None = None) -> Buffer:
        output = self._buffer(weight.outputs, rows.outputs_only)
        self._program().linear(
            rows.native,
            self._norm(weight.norm),
            weight.words,
            weight.scales,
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
        self._program().attention(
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
        self._program().select_outputs(rows.native, output.native)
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
            spare.append(zeros((rows, round_up(width, PANEL_COLUMNS) + STRIP_COLUMNS), torch.float32))
            self._kept.append(spare[0])
        values = spare.pop()
        buffer = Buffer(values, width, outputs_only, self._native.Matrix(values, width, outputs_only))
        weakref.finalize(buffer, spare.append, values)
        return buffer
