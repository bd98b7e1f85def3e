"""Launches the kernels. Nothing here waits for the device, so a step can be captured as a graph.

The residual stream is float32. What only a matmul will read is rounded as it is written.
"""

import math
from collections.abc import Callable

import torch
from triton import cdiv, next_power_of_2

from gpu_workers.backends.cuda.attention import MAX_SPAN_ROWS, paged_attention, rotate_and_cache
from gpu_workers.backends.cuda.inputs import DeviceBatch
from gpu_workers.backends.cuda.matmul import choose_tiling, fused_matmul, normalise
from gpu_workers.distributed.group import TensorParallelGroup
from gpu_workers.layers.operations import AttentionSpec, FusedLinear, Norm

_NO_WINDOW = 1 << 30


class CudaOperations:
    def __init__(
        self,
        batch: DeviceBatch,
        kv_cache: torch.Tensor,
        tp_group: TensorParallelGroup,
        on_layer: Callable[[], None] = lambda: None,
    ) -> None:
        self._on_layer = on_layer
        self._batch = batch
        self._kv_cache = kv_cache
        self._tp_group = tp_group

    def embed(
        self,
        table: FusedLinear,
        shard: range,
        by_position: bool = False,
        residual: torch.Tensor | None = None,
        module: str = "",
    ) -> torch.Tensor:
        index = (self._batch.positions if by_position else self._batch.input_ids) - shard.start
        weight = table.proj.tensor
        if shard:
            clamped = index.clamp(0, len(shard) - 1)
            rows = weight.index_select(0, clamped).float().masked_fill_((clamped != index)[:, None], 0)
        else:
            rows = weight.new_zeros(len(index), weight.shape[1], dtype=torch.float32)
        return rows if residual is None else rows + residual

    def linear(
        self, rows: torch.Tensor, weight: FusedLinear, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        proj, up_proj = weight.proj, weight.up_proj
        num_outputs, num_inputs = proj.tensor.shape
        dtype = proj.tensor.dtype
        output = rows.new_empty(
            len(rows), num_outputs, dtype=torch.float32 if weight.activation == "none" else dtype
        )
        if not output.numel():
            return output
        rows = _normalise(rows, weight.norm, dtype) if weight.norm else rows.to(dtype)
        tiling = choose_tiling(len(rows), gated=up_proj is not None)
        grid = cdiv(len(rows), tiling["tile_rows"]), cdiv(num_outputs, tiling["tile_columns"])
        fused_matmul[grid](
            source=rows,
            weight=proj.weight,
            bias=proj.bias,
            up_weight=up_proj and up_proj.weight,
            up_bias=up_proj and up_proj.bias,
            residual=residual,
            output=output,
            num_rows=len(rows),
            num_inputs=num_inputs,
            num_outputs=num_outputs,
            activation=weight.activation,
            # Left free, the compiler may fuse a multiply and an add in one tiling and not in another.
            enable_fp_fusion=False,
            **tiling,
        )
        return output

    def attention(self, qkv: torch.Tensor, spec: AttentionSpec) -> torch.Tensor:
        self._on_layer()
        batch = self._batch
        queries = self._kv_cache.new_empty(len(qkv), spec.num_heads * spec.head_dim)
        if spec.num_kv_heads == 0:
            return queries
        key_cache, value_cache = self._kv_cache[spec.cache_index]
        queries_per_kv = spec.num_heads // spec.num_kv_heads
        common = {
            "queries": queries,
            "key_cache": key_cache,
            "value_cache": value_cache,
            "num_kv_heads": spec.num_kv_heads,
            "queries_per_kv": queries_per_kv,
            "head_dim": spec.head_dim,
            "padded_head_dim": max(16, next_power_of_2(spec.head_dim)),
            "enable_fp_fusion": False,
        }
        rotate_and_cache[len(qkv), spec.num_kv_heads](
            qkv=qkv,
            q_norm_weight=spec.q_norm and spec.q_norm.weight,
            k_norm_weight=spec.k_norm and spec.k_norm.weight,
            rotary_table=spec.rotary_table,
            positions=batch.positions,
            slot_mapping=batch.slot_mapping,
            eps=spec.q_norm.eps if spec.q_norm else 0.0,
            padded_queries_per_kv=next_power_of_2(queries_per_kv),
            half_rotary_dim=0 if spec.rotary_table is None else spec.rotary_table.shape[1] // 2,
            **common,
        )
        output = torch.empty_like(queries)
        paged_attention[len(batch.span_first_rows), spec.num_kv_heads](
            span_first_rows=batch.span_first_rows,
            span_num_rows=batch.span_num_rows,
            span_first_positions=batch.span_first_positions,
            span_block_table_starts=batch.span_block_table_starts,
            block_tables=batch.block_tables,
            output=output,
            log2_scale=spec.scale * math.log2(math.e),
            sliding_window=spec.sliding_window or _NO_WINDOW,
            padded_queries=max(16, next_power_of_2(MAX_SPAN_ROWS * queries_per_kv)),
            num_stages=2,
            **common,
        )
        return output

    def slice_columns(
        self, rows: torch.Tensor, columns: range, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        rows = rows[:, columns.start : columns.stop]
        return rows.clone(memory_format=torch.contiguous_format) if residual is None else rows + residual

    def all_gather(self, rows: torch.Tensor, shards: list[range]) -> torch.Tensor:
        return self._tp_group.all_gather(rows, shards)

    def select_logits_rows(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.index_select(0, self._batch.logits_indices)


def _normalise(rows: torch.Tensor, norm: Norm, dtype: torch.dtype) -> torch.Tensor:
    output, width = torch.empty_like(rows, dtype=dtype), rows.shape[1]
    normalise[(len(rows),)](
        source=rows,
        weight=norm.weight,
        bias=norm.bias,
        output=output,
        width=width,
        eps=norm.eps,
        is_layer_norm=norm.is_layer_norm,
        padded_width=next_power_of_2(width),
        num_warps=8,
    )
    return output
