"""Runs a model's Python code once, and records each operation with its buffers for replay."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from gpu_workers.backends.cpu.allocation import lazy_zeros
from gpu_workers.backends.cpu.packing import PANEL_COLUMNS, STRIP_COLUMNS, CpuLinear, pad_rows, round_up
from gpu_workers.backends.interface import BatchLimits
from gpu_workers.batch import Batch
from gpu_workers.distributed.group import TensorParallelGroup
from gpu_workers.layers.operations import AttentionSpec, Norm


@dataclass(eq=False)
class Buffer:
    """Activations in a recording. Their memory is used again once the model drops them."""

    values: torch.Tensor
    width: int
    # It has a row for each of the batch's `logits_indices`, and not for each token.
    logits_rows_only: bool
    # The kernels' view of it.
    matrix: Any


class Recorder:
    """`segments` is the recording: one native call, unless all-gathers have to go over the network."""

    def __init__(
        self,
        kernels: Any,
        pool: Any,
        kv_cache: torch.Tensor,
        limits: BatchLimits,
        tp_group: TensorParallelGroup,
    ) -> None:
        self.segments: list[Callable[[Batch], None]] = []
        self._kernels = kernels
        self._pool = pool
        self._kv_cache = kv_cache
        self._limits = limits
        self._tp_group = tp_group
        self._open_program: Any = None
        self._free_buffers: defaultdict[tuple[int, bool], list[torch.Tensor]] = defaultdict(list)
        # Programs hold bare addresses into these.
        self._kept_alive: list[object] = []

    def embed(
        self, table: CpuLinear, shard: range, by_position: bool = False, residual: Buffer | None = None
    ) -> Buffer:
        output = self._new_buffer(table.num_inputs, logits_rows_only=False)
        self._program().embed(
            table=table.words,
            scales=table.scales,
            first=shard.start,
            count=len(shard),
            by_position=by_position,
            residual=residual and residual.matrix,
            output=output.matrix,
        )
        self._kept_alive.append(table)
        return output

    def linear(self, rows: Buffer, weight: CpuLinear, residual: Buffer | None = None) -> Buffer:
        output = self._new_buffer(weight.num_outputs, rows.logits_rows_only)
        self._program().linear(
            input=rows.matrix,
            norm=self._norm(weight.norm),
            weight=weight.words,
            scales=weight.scales,
            bias=weight.bias,
            activation=self._kernels.Activation[weight.activation],
            gated=weight.gated,
            residual=residual and residual.matrix,
            output=output.matrix,
        )
        self._kept_alive.append(weight)
        return output

    def attention(self, qkv: Buffer, spec: AttentionSpec) -> Buffer:
        output = self._new_buffer(spec.num_heads * spec.head_dim, logits_rows_only=False)
        self._program().attention(
            input=qkv.matrix,
            num_heads=spec.num_heads,
            num_kv_heads=spec.num_kv_heads,
            head_dim=spec.head_dim,
            sliding_window=spec.sliding_window,
            scale=spec.scale,
            q_norm=self._norm(spec.q_norm),
            k_norm=self._norm(spec.k_norm),
            rotary_table=spec.rotary_table,
            kv_cache=self._kv_cache,
            layer_index=spec.layer_index,
            output=output.matrix,
        )
        self._kept_alive.append(spec)
        return output

    def slice_columns(self, rows: Buffer, columns: range, residual: Buffer | None = None) -> Buffer:
        output = self._new_buffer(len(columns), rows.logits_rows_only)
        self._program().slice_columns(
            input=rows.matrix,
            first=columns.start,
            residual=residual and residual.matrix,
            output=output.matrix,
        )
        return output

    def all_gather(self, rows: Buffer, shards: list[range]) -> Buffer:
        tp_group, logits_rows_only = self._tp_group, rows.logits_rows_only
        output = self._new_buffer(shards[-1].stop, logits_rows_only)
        if tp_group.shm_communicator is not None:
            self._program().all_gather(
                tp_group.shm_communicator, rows.matrix, shards[tp_group.rank].start, output.matrix
            )
            return output
        # The closure must not hold the buffers themselves, or their memory would never be used again.
        source, target = rows.values[:, : rows.width], output.values[:, : output.width]

        def gather_over_gloo(batch: Batch) -> None:
            num_rows = len(batch.logits_indices if logits_rows_only else batch.input_ids)
            target[:num_rows] = tp_group.all_gather(source[:num_rows], shards)

        self.segments.append(gather_over_gloo)
        self._open_program = None
        return output

    def select_logits_rows(self, rows: Buffer) -> Buffer:
        output = self._new_buffer(rows.width, logits_rows_only=True)
        self._program().select_logits_rows(rows.matrix, output.matrix)
        return output

    def _program(self) -> Any:
        if self._open_program is None:
            self._open_program = self._kernels.Program(self._pool, self._limits)
            self.segments.append(self._open_program.run)
        return self._open_program

    def _norm(self, norm: Norm | None) -> Any:
        if norm is None:
            return None
        weight = pad_rows(norm.weight, STRIP_COLUMNS)
        bias = None if norm.bias is None else pad_rows(norm.bias, STRIP_COLUMNS)
        self._kept_alive += [weight, bias]
        return self._kernels.Norm(weight=weight, bias=bias, eps=norm.eps, is_layer_norm=norm.is_layer_norm)

    def _new_buffer(self, width: int, logits_rows_only: bool) -> Buffer:
        free = self._free_buffers[width, logits_rows_only]
        if free:
            values = free.pop()
        else:
            num_rows = self._limits.max_num_logits if logits_rows_only else self._limits.max_num_tokens
            # The extra line lets a vector be read from any column, and spreads rows over cache sets.
            values = lazy_zeros((num_rows, round_up(width, PANEL_COLUMNS) + STRIP_COLUMNS), torch.float32)
            self._kept_alive.append(values)
        buffer = Buffer(
            values, width, logits_rows_only, self._kernels.Matrix(values, width, logits_rows_only)
        )
        weakref.finalize(buffer, free.append, values)
        return buffer
