"""Runs a model's Python code once, and records each operation with its buffers for replay."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from gpu_workers.backends.cpu.allocation import lazy_zeros
from gpu_workers.backends.cpu.cache import STATE_STRIP_COLUMNS, CpuCache
from gpu_workers.backends.cpu.packing import CpuLinear, PackedMatrix
from gpu_workers.backends.cpu.panels import PANEL_COLUMNS, STRIP_COLUMNS, pad_rows, round_up
from gpu_workers.backends.interface import BatchLimits
from gpu_workers.batch import Batch
from gpu_workers.distributed.group import TensorParallelGroup
from gpu_workers.layers.lora import LoraSite, ModuleOutputs
from gpu_workers.layers.operations import Activation, AttentionSpec, ConvSpec, DeltaRuleSpec, Norm, RouterSpec


class RowKind(NamedTuple):
    # The rows are for the batch's `logits_indices`, and not for all of its tokens.
    logits_rows_only: bool = False
    # More than one between the matmuls of experts.
    rows_per_token: int = 1

    def num_rows(self, num_tokens: int, num_logits: int) -> int:
        return self.rows_per_token * (num_logits if self.logits_rows_only else num_tokens)


@dataclass(eq=False)
class Buffer:
    """Activations in a recording. Their memory is used again once the model drops them."""

    values: torch.Tensor
    width: int
    kind: RowKind
    # The kernels' view of it.
    matrix: Any


class CpuRouting(NamedTuple):
    native: Any
    top_k: int


class Recorder:
    """`segments` is the recording: one native call, unless all-gathers have to go over the network."""

    def __init__(
        self, kernels: Any, pool: Any, cache: CpuCache, limits: BatchLimits, tp_group: TensorParallelGroup
    ) -> None:
        # Each also takes the kernels' view of every chunk's adapter.
        self.segments: list[Callable[[Batch, list[Any]], None]] = []
        self.lora_sites: list[LoraSite] = []
        self._kernels = kernels
        self._pool = pool
        self._cache = cache
        self._limits = limits
        self._tp_group = tp_group
        self._open_program: Any = None
        self._free_buffers: defaultdict[tuple[int, RowKind], list[torch.Tensor]] = defaultdict(list)
        # Programs hold bare addresses into these.
        self._kept_alive: list[object] = []

    # Rows

    def embed(
        self,
        table: CpuLinear,
        shard: range,
        by_position: bool = False,
        residual: Buffer | None = None,
        module: str = "",
    ) -> Buffer:
        output, (entries,) = self._new_buffer(table.num_inputs, RowKind()), table.parts
        origin = (ModuleOutputs(module, shard),) if module else ()
        self._program().embed(
            table=self._weight(entries),
            first=shard.start,
            count=len(shard),
            by_position=by_position,
            residual=residual and residual.matrix,
            output=output.matrix,
            lora_site=self._add_lora_site(LoraSite((origin,), is_embedding=True)),
        )
        return output

    def slice_columns(self, rows: Buffer, columns: range, residual: Buffer | None = None) -> Buffer:
        output = self._new_buffer(len(columns), rows.kind)
        self._program().slice_columns(rows.matrix, columns.start, residual and residual.matrix, output.matrix)
        return output

    def concatenate(self, parts: list[Buffer]) -> Buffer:
        output, first_column = self._new_buffer(sum(part.width for part in parts), parts[0].kind), 0
        for part in parts:
            self._program().place_columns(part.matrix, first_column, output.matrix)
            first_column += part.width
        return output

    def all_gather(self, rows: Buffer, shards: list[range], only_feeds_matmul: bool = False) -> Buffer:
        tp_group, kind = self._tp_group, rows.kind
        output = self._new_buffer(shards[-1].stop, kind)
        if tp_group.shm_communicator is not None:
            self._program().all_gather(
                tp_group.shm_communicator, rows.matrix, shards[tp_group.rank].start, output.matrix
            )
            return output
        # The closure must not hold the buffers themselves, or their memory would never be used again.
        source, target = rows.values[:, : rows.width], output.values[:, : output.width]

        def gather_over_gloo(batch: Batch, adapters: list[Any]) -> None:
            num_rows = kind.num_rows(len(batch.input_ids), len(batch.logits_indices))
            target[:num_rows] = tp_group.all_gather(source[:num_rows], shards)

        self.segments.append(gather_over_gloo)
        self._open_program = None
        return output

    def select_logits_rows(self, rows: Buffer) -> Buffer:
        output = self._new_buffer(rows.width, RowKind(logits_rows_only=True))
        self._program().select_logits_rows(rows.matrix, output.matrix)
        return output

    def norm(self, rows: Buffer, norm: Norm, residual: Buffer | None = None) -> Buffer:
        output = self._new_buffer(rows.width, rows.kind)
        self._program().norm(
            rows.matrix, self._norm(norm), len(norm.weight), residual and residual.matrix, output.matrix
        )
        return output

    def scale(self, rows: Buffer, factor: float, residual: Buffer | None = None) -> Buffer:
        output = self._new_buffer(rows.width, rows.kind)
        self._program().scale(rows.matrix, factor, residual and residual.matrix, output.matrix)
        return output

    def softcap(self, rows: Buffer, cap: float) -> Buffer:
        output = self._new_buffer(rows.width, rows.kind)
        self._program().softcap(rows.matrix, cap, output.matrix)
        return output

    def gate(
        self, rows: Buffer, gates: Buffer, activation: Activation, residual: Buffer | None = None
    ) -> Buffer:
        output, function = self._new_buffer(rows.width, rows.kind), self._kernels.Activation[activation]
        self._program().gate(rows.matrix, gates.matrix, function, residual and residual.matrix, output.matrix)
        return output

    # Matmuls

    def linear(self, rows: Buffer, weight: CpuLinear, residual: Buffer | None = None) -> Buffer:
        if weight.up_proj:
            assert residual is None
            residual = self.linear(rows, weight.up_proj)
        if len(weight.parts) == 1:
            return self._matmul(rows, weight, weight.parts[0], residual)
        outputs, first = [], 0
        for part in weight.parts:
            own_residual = residual and self.slice_columns(residual, range(first, first + part.num_outputs))
            outputs.append(self._matmul(rows, weight, part, own_residual))
            first += part.num_outputs
        return self.concatenate(outputs)

    def _matmul(self, rows: Buffer, linear: CpuLinear, part: PackedMatrix, residual: Buffer | None) -> Buffer:
        output = self._new_buffer(part.num_outputs, rows.kind)
        self._program().linear(
            input=rows.matrix,
            norm=self._norm(linear.norm),
            weight=self._weight(part),
            epilogue=self._epilogue(linear),
            residual=residual and residual.matrix,
            output=output.matrix,
            lora_site=self._add_lora_site(LoraSite(part.origins, is_embedding=False)),
        )
        return output

    def route(self, logits: Buffer, spec: RouterSpec) -> CpuRouting:
        routing = CpuRouting(self._kernels.Routing(), spec.top_k)
        self._program().route(logits.matrix, spec, routing.native)
        self._kept_alive += [spec, routing]
        return routing

    def experts_up(self, rows: Buffer, experts: list[CpuLinear], routing: CpuRouting) -> Buffer:
        return self._expert_linear(rows, experts, routing, input_is_by_token=True)

    def experts_down(
        self, rows: Buffer, experts: list[CpuLinear], routing: CpuRouting, residual: Buffer | None = None
    ) -> Buffer:
        by_expert = self._expert_linear(rows, experts, routing, input_is_by_token=False)
        output = self._new_buffer(by_expert.width, RowKind(rows.kind.logits_rows_only))
        self._program().combine_experts(
            by_expert.matrix, routing.native, residual and residual.matrix, output.matrix
        )
        return output

    def _expert_linear(
        self, rows: Buffer, experts: list[CpuLinear], routing: CpuRouting, input_is_by_token: bool
    ) -> Buffer:
        up_projs = [expert.up_proj for expert in experts if expert.up_proj]
        up = self._expert_linear(rows, up_projs, routing, input_is_by_token) if up_projs else None
        output = self._new_buffer(experts[0].num_outputs, RowKind(rows.kind.logits_rows_only, routing.top_k))
        self._program().expert_linear(
            input=rows.matrix,
            input_is_by_token=input_is_by_token,
            norm=self._norm(experts[0].norm),
            weights=[self._weight(expert.parts[0]) for expert in experts],
            epilogue=self._epilogue(experts[0]),
            routing=routing.native,
            residual=up and up.matrix,
            output=output.matrix,
        )
        return output

    # Mixers

    def attention(self, qkv: Buffer, spec: AttentionSpec) -> Buffer:
        output = self._new_buffer(spec.num_heads * spec.head_dim, RowKind())
        self._program().attention(
            input=qkv.matrix,
            spec=spec,
            q_norm=self._norm(spec.q_norm),
            k_norm=self._norm(spec.k_norm),
            v_norm=self._norm(spec.v_norm),
            cache=self._cache.native_layer(spec.cache_index),
            in_window_blocks=self._cache.spec.layers[spec.cache_index].in_window_blocks,
            output=output.matrix,
        )
        self._kept_alive.append(spec)
        return output

    def causal_conv(self, rows: Buffer, spec: ConvSpec) -> Buffer:
        output, padding = self._new_buffer(rows.width, RowKind()), [0, -rows.width % STATE_STRIP_COLUMNS]
        weight = functional.pad(spec.weight, padding)
        bias = None if spec.bias is None else functional.pad(spec.bias, padding)
        self._program().causal_conv(
            input=rows.matrix,
            weight=weight,
            bias=bias,
            activation=self._kernels.Activation[spec.activation],
            states=self._cache.native_state(spec.state_index),
            output=output.matrix,
        )
        self._kept_alive += [weight, bias]
        return output

    def gated_delta_rule(self, qkv: Buffer, gates: Buffer, spec: DeltaRuleSpec) -> Buffer:
        output = self._new_buffer(spec.num_value_heads * spec.value_dim, RowKind())
        states = self._cache.native_state(spec.state_index)
        self._program().gated_delta_rule(qkv.matrix, gates.matrix, spec, states, output.matrix)
        self._kept_alive.append(spec)
        return output

    # The kernels' views of what operations are given

    def _program(self) -> Any:
        if self._open_program is None:
            self._open_program = self._kernels.Program(self._pool, self._limits)
            self.segments.append(self._open_program.run)
        return self._open_program

    def _add_lora_site(self, site: LoraSite) -> int:
        if not any(site.origins):
            return -1
        self.lora_sites.append(site)
        return len(self.lora_sites) - 1

    def _weight(self, packed: PackedMatrix) -> Any:
        grouped_format = packed.layout and self._kernels.GroupedFormat(packed.layout)
        self._kept_alive += [packed, grouped_format]
        return self._kernels.PackedWeight(packed.words, packed.scales, packed.bias, grouped_format)

    def _epilogue(self, linear: CpuLinear) -> Any:
        clamped = linear.clamped_swiglu
        gating = "in_panel" if linear.gated else "by_residual" if linear.up_proj else "none"
        return self._kernels.Epilogue(
            activation=self._kernels.Activation[linear.activation],
            gating=self._kernels.Gating[gating],
            scale=linear.scale,
            swiglu_alpha=clamped.alpha if clamped else 0,
            swiglu_limit=clamped.limit if clamped else 0,
        )

    def _norm(self, norm: Norm | None) -> Any:
        if norm is None:
            return None
        weight = pad_rows(norm.weight, STRIP_COLUMNS)
        bias = None if norm.bias is None else pad_rows(norm.bias, STRIP_COLUMNS)
        self._kept_alive += [weight, bias]
        return self._kernels.Norm(weight=weight, bias=bias, eps=norm.eps, is_layer_norm=norm.is_layer_norm)

    def _new_buffer(self, width: int, kind: RowKind) -> Buffer:
        free = self._free_buffers[width, kind]
        if free:
            values = free.pop()
        else:
            num_rows = kind.num_rows(self._limits.max_num_tokens, self._limits.max_num_logits)
            # The extra line lets a vector be read from any column, and spreads rows over cache sets.
            values = lazy_zeros((num_rows, round_up(width, PANEL_COLUMNS) + STRIP_COLUMNS), torch.float32)
            self._kept_alive.append(values)
        buffer = Buffer(values, width, kind, self._kernels.Matrix(values, width, *kind))
        weakref.finalize(buffer, free.append, values)
        return buffer
