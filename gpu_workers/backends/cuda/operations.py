"""Launches the kernels. Nothing here waits for the device, so a step can be captured as a graph.

The residual stream is float32. What only a product will read is rounded as it is written.
"""

import math

import torch
from triton import cdiv, next_power_of_2

from gpu_workers.backends.cuda.attention import SPAN_ROWS, attend, rotate_and_store
from gpu_workers.backends.cuda.inputs import Inputs
from gpu_workers.backends.cuda.product import multiply, normalise, tiling
from gpu_workers.backends.interface import Attention, Projection
from gpu_workers.group.collectives import Group

_NO_WINDOW = 1 << 30


class CudaOperations:
    def __init__(self, inputs: Inputs, cache: torch.Tensor, group: Group) -> None:
        self._inputs = inputs
        self._cache = cache
        self._group = group

    def embed(
        self, table: Projection, held: range, by_position: bool = False, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        index = (self._inputs.positions if by_position else self._inputs.tokens) - held.start
        weight = table.affine.weight
        if held:
            known = index.clamp(0, len(held) - 1)
            rows = weight.index_select(0, known).float().masked_fill_((known != index)[:, None], 0)
        else:
            rows = weight.new_zeros(len(index), weight.shape[1], dtype=torch.float32)
        return rows if residual is None else rows + residual

    def columns(
        self, rows: torch.Tensor, wanted: range, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        rows = rows[:, wanted.start : wanted.stop]
        return rows.clone(memory_format=torch.contiguous_format) if residual is None else rows + residual

    def gather(self, rows: torch.Tensor, shares: list[range]) -> torch.Tensor:
        return self._group.gather(rows, shares)

    def select_outputs(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.index_select(0, self._inputs.output_rows)

    def linear(
        self, rows: torch.Tensor, weight: Projection, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        affine, multiplier, norm = weight.affine, weight.multiplier, weight.norm
        (outputs, inputs), narrow = affine.weight.shape, affine.weight.dtype
        output = rows.new_empty(
            len(rows), outputs, dtype=torch.float32 if weight.activation == "none" else narrow
        )
        if not output.numel():
            return output
        if norm:
            source, rows = rows, torch.empty_like(rows, dtype=narrow)
            normalise[(len(rows),)](
                source,
                norm.scale,
                norm.shift,
                rows,
                inputs,
                norm.epsilon,
                norm.centred,
                next_power_of_2(inputs),
                num_warps=8,
            )
        tile = tiling(len(rows), gated=multiplier is not None)
        multiply[cdiv(len(rows), tile["tile_rows"]), cdiv(outputs, tile["tile_columns"])](
            rows.to(narrow),
            affine.weight,
            affine.bias,
            multiplier and multiplier.weight,
            multiplier and multiplier.bias,
            residual,
            output,
            len(rows),
            inputs,
            outputs,
            weight.activation,
            # Left free, the compiler may fuse a multiply and an add in one tiling and not in another.
            enable_fp_fusion=False,
            **tile,
        )
        return output

    def attention(self, rows: torch.Tensor, attention: Attention) -> torch.Tensor:
        inputs, size, kv_heads = self._inputs, attention.head_size, attention.kv_heads
        queries = self._cache.new_empty(len(rows), attention.query_heads * size)
        if kv_heads == 0:
            return queries
        keys, values = self._cache[attention.layer]
        group, padded_size = attention.query_heads // kv_heads, max(16, next_power_of_2(size))
        query_norm, key_norm = attention.query_norm, attention.key_norm
        rotate_and_store[len(rows), kv_heads](
            rows,
            query_norm and query_norm.scale,
            key_norm and key_norm.scale,
            attention.rotary,
            inputs.positions,
            inputs.slots,
            queries,
            keys,
            values,
            query_norm.epsilon if query_norm else 0.0,
            kv_heads,
            group,
            next_power_of_2(group),
            size,
            padded_size,
            0 if attention.rotary is None else attention.rotary.shape[1] // 2,
            enable_fp_fusion=False,
        )
        output = torch.empty_like(queries)
        attend[len(inputs.spans), kv_heads](
            queries,
            keys,
            values,
            inputs.spans,
            inputs.tables,
            output,
            attention.scale * math.log2(math.e),
            attention.window or _NO_WINDOW,
            kv_heads,
            group,
            max(16, next_power_of_2(SPAN_ROWS * group)),
            size,
            padded_size,
            num_stages=2,
            enable_fp_fusion=False,
        )
        return output
