"""Each operation in plain PyTorch, as layers/operations.py describes it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from gpu_workers.backends.paged_attention import AttentionMetadata, paged_attention
from gpu_workers.distributed.group import TensorParallelGroup
from gpu_workers.layers.lora import LoraWeights, adapted_outputs
from gpu_workers.layers.operations import (
    Activation,
    AttentionSpec,
    ConvSpec,
    DeltaRuleSpec,
    FusedLinear,
    Linear,
    Norm,
    RouterSpec,
)

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda rows: rows,
    "silu": functional.silu,
    "gelu_tanh": lambda rows: functional.gelu(rows, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}


@dataclass
class ReferenceCache:
    # Each is [keys or values, slot, KV head, dimension].
    layers: list[Tensor]
    window_layers: set[int] = field(default_factory=set)
    # Each is [slot, row, column].
    states: list[Tensor] = field(default_factory=list)


class ReferenceRouting(NamedTuple):
    """Each is [token, top_k]."""

    experts: Tensor
    weights: Tensor


class ReferenceOperations:
    def __init__(
        self,
        metadata: AttentionMetadata,
        cache: ReferenceCache,
        tp_group: TensorParallelGroup,
        on_progress: Callable[[], None] = lambda: None,
        adapters: Mapping[int, LoraWeights] | None = None,
    ) -> None:
        self._on_progress = on_progress
        self._metadata = metadata
        self._cache = cache
        self._tp_group = tp_group
        # Those that the batch names, by handle; and each row's handle.
        self._adapters = adapters or {}
        self._row_handles = torch.zeros(0)
        if adapters:
            num_rows = torch.tensor(metadata.batch.query_start_loc).diff()
            self._row_handles = torch.tensor(metadata.batch.adapter_handles).repeat_interleave(num_rows)
        self._has_only_logits_rows = False

    # Rows

    def embed(
        self,
        table: FusedLinear,
        shard: range,
        by_position: bool = False,
        residual: Tensor | None = None,
        module: str = "",
    ) -> Tensor:
        index = (self._metadata.positions if by_position else self._metadata.input_ids) - shard.start
        in_shard = (index >= 0) & (index < len(shard))
        rows = torch.zeros(len(index), table.proj.weight.shape[1])
        rows[in_shard] = table.proj.tensor[index[in_shard]]
        for handle, adapter in self._adapters.items():
            if lora := adapter.get(module):
                own = in_shard & (self._row_handles == handle)
                rows[own] += lora.scale * lora.a.T[index[own] + shard.start] @ lora.b.T
        return _add(rows, residual)

    def slice_columns(self, rows: Tensor, columns: range, residual: Tensor | None = None) -> Tensor:
        return _add(rows[:, columns.start : columns.stop], residual)

    def concatenate(self, parts: list[Tensor]) -> Tensor:
        return torch.cat(parts, dim=1)

    def all_gather(self, rows: Tensor, shards: list[range], only_feeds_matmul: bool = False) -> Tensor:
        return self._tp_group.all_gather(rows, shards)

    def select_logits_rows(self, rows: Tensor) -> Tensor:
        # No matmul has all rows after this.
        self._has_only_logits_rows = True
        return rows[self._metadata.logits_indices]

    def norm(self, rows: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        width = len(norm.weight)
        return _add(_normalise(rows.unflatten(1, (rows.shape[1] // width, width)), norm).flatten(1), residual)

    def scale(self, rows: Tensor, factor: float, residual: Tensor | None = None) -> Tensor:
        return _add(rows * factor, residual)

    def softcap(self, rows: Tensor, cap: float) -> Tensor:
        return cap * torch.tanh(rows / cap)

    def gate(
        self, rows: Tensor, gates: Tensor, activation: Activation, residual: Tensor | None = None
    ) -> Tensor:
        return _add(rows * _ACTIVATIONS[activation](gates), residual)

    # Matmuls

    def linear(self, rows: Tensor, weight: FusedLinear, residual: Tensor | None = None) -> Tensor:
        self._on_progress()
        rows = _normalise(rows, weight.norm)
        output = _ACTIVATIONS[weight.activation](self._project(rows, weight.proj))
        if weight.up_proj:
            up = self._project(rows, weight.up_proj)
            if clamped := weight.clamped_swiglu:
                output = output.clamp(max=clamped.limit)
                output, up = (
                    output * torch.sigmoid(clamped.alpha * output),
                    up.clamp(-clamped.limit, clamped.limit) + 1,
                )
            output = output * up
        return _add(output * weight.scale, residual)

    def _project(self, rows: Tensor, linear: Linear) -> Tensor:
        output = functional.linear(rows, linear.tensor, linear.bias)
        for handle, adapter in self._adapters.items():
            own = self._row_handles == handle
            own = own[self._metadata.logits_indices] if self._has_only_logits_rows else own
            for name, (columns, module_rows) in adapted_outputs(linear.origin, adapter).items():
                lora = adapter[name]
                delta = lora.scale * (rows[own] @ lora.a.T) @ lora.b[module_rows].T
                output[own.nonzero(), torch.tensor(columns)] += delta
        return output

    def route(self, logits: Tensor, spec: RouterSpec) -> ReferenceRouting:
        scores = logits.sigmoid() if spec.scoring == "sigmoid" else logits.softmax(-1)
        keys = logits if spec.selection_bias is None else scores + spec.selection_bias
        by_group = keys.unflatten(1, (spec.num_groups, -1))
        group_keys = by_group.topk(min(2, by_group.shape[2])).values.sum(-1)
        is_left_out = torch.ones_like(group_keys, dtype=torch.bool).scatter(
            1, _best(group_keys, spec.top_k_groups), False
        )
        experts = _best(by_group.masked_fill(is_left_out[..., None], -torch.inf).flatten(1), spec.top_k)
        weights = scores.gather(1, experts)
        if spec.renormalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return ReferenceRouting(experts, weights * spec.expert_scales[experts])

    def experts_up(self, rows: Tensor, experts: list[FusedLinear], routing: ReferenceRouting) -> Tensor:
        return self._expert_linear(rows.repeat_interleave(routing.experts.shape[1], dim=0), experts, routing)

    def experts_down(
        self,
        rows: Tensor,
        experts: list[FusedLinear],
        routing: ReferenceRouting,
        residual: Tensor | None = None,
    ) -> Tensor:
        by_token = self._expert_linear(rows, experts, routing).unflatten(0, routing.experts.shape)
        return _add((by_token * routing.weights[..., None]).sum(1), residual)

    def _expert_linear(self, rows: Tensor, experts: list[FusedLinear], routing: ReferenceRouting) -> Tensor:
        chosen = routing.experts.flatten()
        output = torch.empty(len(rows), len(experts[0].proj.weight))
        for expert in chosen.unique().tolist():
            output[chosen == expert] = self.linear(rows[chosen == expert], experts[expert])
        return output

    # Mixers

    def attention(self, qkv: Tensor, spec: AttentionSpec) -> Tensor:
        if spec.num_kv_heads == 0:
            return qkv
        metadata = self._window_metadata if spec.cache_index in self._cache.window_layers else self._metadata
        key_cache, value_cache = self._cache.layers[spec.cache_index]
        heads = qkv.unflatten(1, (-1, spec.head_dim))
        queries = self._rotate(_normalise(heads[:, : spec.num_heads], spec.q_norm), spec.rotary_table)
        if spec.query_scales is not None:
            queries = queries * spec.query_scales[metadata.positions, None, None]
        if not spec.shares_kv:
            keys, values = heads[:, spec.num_heads :].chunk(2, dim=1)
            key_cache[metadata.slot_mapping] = self._rotate(_normalise(keys, spec.k_norm), spec.rotary_table)
            value_cache[metadata.slot_mapping] = _normalise(values, spec.v_norm)
        output = paged_attention(
            metadata,
            queries,
            key_cache,
            value_cache,
            spec.scale,
            spec.sliding_window,
            self._on_progress,
            sinks=spec.sinks,
        )
        return output.flatten(1)

    def causal_conv(self, rows: Tensor, spec: ConvSpec) -> Tensor:
        def advance(row: int, history: Tensor) -> Tensor:
            inputs = torch.cat([history, rows[row, None]])
            history.copy_(inputs[1:])
            return _add((inputs * spec.weight).sum(0), spec.bias)

        return _ACTIVATIONS[spec.activation](self._run_recurrence(spec.state_index, advance))

    def gated_delta_rule(self, qkv: Tensor, gates: Tensor, spec: DeltaRuleSpec) -> Tensor:
        num_heads, keys_width = spec.num_value_heads, spec.num_key_heads * spec.key_dim
        if num_heads == 0:
            return qkv
        heads = qkv[:, : 2 * keys_width].unflatten(1, (2, -1, spec.key_dim))
        heads = heads * torch.rsqrt(heads.square().sum(-1, keepdim=True) + 1e-6)
        queries, keys = heads.repeat_interleave(num_heads // spec.num_key_heads, dim=2).unbind(1)
        values = qkv[:, 2 * keys_width :].unflatten(1, (num_heads, -1))
        betas = gates[:, :num_heads].sigmoid()
        decays = torch.exp(-spec.decay_rates * functional.softplus(gates[:, num_heads:] + spec.dt_bias))

        def advance(row: int, flat_state: Tensor) -> Tensor:
            state = flat_state.view(num_heads, spec.key_dim, spec.value_dim)
            state *= decays[row, :, None, None]
            deltas = (values[row] - torch.einsum("hk,hkv->hv", keys[row], state)) * betas[row, :, None]
            state += torch.einsum("hk,hv->hkv", keys[row], deltas)
            return torch.einsum("hk,hkv->hv", queries[row], state).flatten()

        output: Tensor = self._run_recurrence(spec.state_index, advance) * spec.key_dim**-0.5
        return output

    def _run_recurrence(self, state_index: int, advance: Callable[[int, Tensor], Tensor]) -> Tensor:
        """`advance` takes a row and the state, which it updates, and gives the row's output."""
        batch, slots = self._metadata.batch, self._cache.states[state_index]
        save_slots = dict(zip(batch.state_save_rows, batch.state_save_slots, strict=True))
        outputs = []
        for chunk, slot in zip(batch.chunks(), batch.state_slots, strict=True):
            if chunk.first_position == 0:
                slots[slot] = 0
            for row in range(chunk.first_row, chunk.first_row + chunk.num_rows):
                outputs.append(advance(row, slots[slot]))
                if row in save_slots:
                    slots[save_slots[row]] = slots[slot]
                self._on_progress()
        return torch.stack(outputs)

    @cached_property
    def _window_metadata(self) -> AttentionMetadata:
        return AttentionMetadata(self._metadata.batch, in_window_blocks=True)

    def _rotate(self, heads: Tensor, table: Tensor | None) -> Tensor:
        if table is None:
            return heads
        cosines, sines = table[self._metadata.positions, None].chunk(2, dim=-1)
        half = cosines.shape[-1]
        first, second, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
        return torch.cat([first * cosines - second * sines, second * cosines + first * sines, rest], dim=-1)


def _add(rows: Tensor, residual: Tensor | None) -> Tensor:
    return rows if residual is None else rows + residual


def _best(keys: Tensor, count: int) -> Tensor:
    """Ties go to the lower index."""
    return keys.argsort(dim=-1, descending=True, stable=True)[:, :count]


def _normalise(rows: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return rows
    if norm.is_layer_norm:
        return functional.layer_norm(rows, rows.shape[-1:], norm.weight, norm.bias, norm.eps)
    return functional.rms_norm(rows, rows.shape[-1:], norm.weight, norm.eps)
