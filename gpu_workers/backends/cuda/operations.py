"""The operations of layers/operations.py. None waits for the device, so a step can be captured as a graph.

The residual stream is float32. What only a matmul will read is rounded as it is written.
"""

import torch
from torch import Tensor

from gpu_workers.backends.cuda import matmul_operations, mixer_operations
from gpu_workers.backends.cuda.matmul_operations import CudaRouting
from gpu_workers.backends.cuda.row_operations import converted, normalised, transform
from gpu_workers.backends.cuda.step_context import StepContext
from gpu_workers.backends.cuda.weights import CudaLinear
from gpu_workers.distributed.group import TensorParallelGroup
from gpu_workers.layers.operations import Activation, AttentionSpec, ConvSpec, DeltaRuleSpec, Norm, RouterSpec


class CudaOperations:
    def __init__(self, step: StepContext, tp_group: TensorParallelGroup) -> None:
        self._step = step
        self._tp_group = tp_group

    # Rows

    def embed(
        self,
        table: CudaLinear,
        shard: range,
        by_position: bool = False,
        residual: Tensor | None = None,
        module: str = "",
    ) -> Tensor:
        indices = self._step.inputs.positions if by_position else self._step.inputs.input_ids
        return matmul_operations.embed(self._step, table, shard, indices, residual, module)

    def slice_columns(self, rows: Tensor, columns: range, residual: Tensor | None = None) -> Tensor:
        rows = rows[:, columns.start : columns.stop]
        return rows if residual is None else transform(self._step, rows, self._like(rows), residual=residual)

    def concatenate(self, parts: list[Tensor]) -> Tensor:
        return torch.cat(parts, dim=1)

    def all_gather(self, rows: Tensor, shards: list[range], only_feeds_matmul: bool = False) -> Tensor:
        if only_feeds_matmul:
            rows = converted(self._step, rows, self._step.dtype)
        return self._tp_group.all_gather(rows, shards)

    def select_logits_rows(self, rows: Tensor) -> Tensor:
        step = self._step
        # No operation has all rows after this.
        step.has_only_logits_rows = True
        output = step.empty(step.max_logits_rows, rows.shape[1], dtype=rows.dtype)
        return transform(step, rows, output, source_rows=step.inputs.logits_indices)

    def norm(self, rows: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        return normalised(self._step, rows, norm, torch.float32, residual)

    def scale(self, rows: Tensor, factor: float, residual: Tensor | None = None) -> Tensor:
        return transform(self._step, rows, self._like(rows), factor=factor, residual=residual)

    def softcap(self, rows: Tensor, cap: float) -> Tensor:
        return transform(self._step, rows, self._like(rows), softcap=cap)

    def gate(
        self, rows: Tensor, gates: Tensor, activation: Activation, residual: Tensor | None = None
    ) -> Tensor:
        return transform(
            self._step, rows, self._like(rows), gates=gates, activation=activation, residual=residual
        )

    def _like(self, rows: Tensor) -> Tensor:
        return self._step.empty(*rows.shape)

    # Matmuls

    def linear(self, rows: Tensor, weight: CudaLinear, residual: Tensor | None = None) -> Tensor:
        return matmul_operations.linear(self._step, rows, weight, residual)

    def route(self, logits: Tensor, spec: RouterSpec) -> CudaRouting:
        return matmul_operations.route(self._step, logits, spec)

    def experts_up(self, rows: Tensor, experts: CudaLinear, routing: CudaRouting) -> Tensor:
        return matmul_operations.linear(self._step, rows, experts, routing=routing, only_feeds_matmul=True)

    def experts_down(
        self, rows: Tensor, experts: CudaLinear, routing: CudaRouting, residual: Tensor | None = None
    ) -> Tensor:
        pair_outputs = matmul_operations.linear(self._step, rows, experts, routing=routing)
        return matmul_operations.combine(self._step, pair_outputs, routing, residual)

    # Mixers

    def attention(self, qkv: Tensor, spec: AttentionSpec) -> Tensor:
        return mixer_operations.attention(self._step, qkv, spec)

    def causal_conv(self, rows: Tensor, spec: ConvSpec) -> Tensor:
        return mixer_operations.causal_conv(self._step, rows, spec)

    def gated_delta_rule(self, qkv: Tensor, gates: Tensor, spec: DeltaRuleSpec) -> Tensor:
        return mixer_operations.gated_delta_rule(self._step, qkv, gates, spec)
