"""Launches the kernels that read weights: embeddings, linears and experts."""

from dataclasses import replace
from typing import NamedTuple

import torch
from triton import cdiv

from gpu_workers.backends.cuda.kernels.embedding import embed_rows
from gpu_workers.backends.cuda.kernels.matmul import (
    NO_PROJECTION,
    Epilogue,
    Projection,
    expert_matmul,
    fused_matmul,
)
from gpu_workers.backends.cuda.kernels.routing import combine_experts, route_tokens
from gpu_workers.backends.cuda.kernels.rows import reorder_inputs
from gpu_workers.backends.cuda.kernels.weight_tiles import INPUT_PADDING
from gpu_workers.backends.cuda.lora_operations import embedding_deltas, linear_deltas
from gpu_workers.backends.cuda.row_operations import converted, elementwise_tiling, normalised, stride_of
from gpu_workers.backends.cuda.step_context import StepContext
from gpu_workers.backends.cuda.tilings import (
    NO_FUSION,
    expert_tiling,
    matmul_tiling,
    padded_dim,
    rows_per_program,
)
from gpu_workers.backends.cuda.weights import CudaLinear, CudaMatrix
from gpu_workers.layers.operations import RouterSpec


class CudaRouting(NamedTuple):
    """A pair is a token with one of its experts."""

    # Each is [token, top_k].
    pair_experts: torch.Tensor
    pair_weights: torch.Tensor
    # How many pairs each expert has, and which.
    expert_counts: torch.Tensor
    expert_pairs: torch.Tensor


def embed(
    step: StepContext,
    table: CudaLinear,
    shard: range,
    indices: torch.Tensor,
    residual: torch.Tensor | None,
    module: str,
) -> torch.Tensor:
    width, first_entry = table.num_inputs, shard.start
    if not shard:
        return step.empty(step.max_rows, width).zero_() if residual is None else residual
    deltas, tile_rows = embedding_deltas(step, module, shard, width), rows_per_program(INPUT_PADDING)
    for part in table.parts:
        output = step.empty(step.max_rows, width)
        embed_rows[cdiv(step.max_rows, tile_rows), cdiv(width, INPUT_PADDING)](
            table=part.tensors,
            input_order=part.input_orders,
            indices=indices,
            lora_deltas=deltas,
            has_adapter=step.rows.has_adapter,
            residual=residual,
            output=output,
            num_rows=step.rows.count,
            first_entry=first_entry,
            num_entries=part.num_outputs,
            form=part.form,
            tile_rows=tile_rows,
            tile_columns=INPUT_PADDING,
            **NO_FUSION,
        )
        residual, first_entry = output, first_entry + part.num_outputs
    return output


def linear(
    step: StepContext,
    rows: torch.Tensor,
    weight: CudaLinear,
    residual: torch.Tensor | None = None,
    routing: CudaRouting | None = None,
    only_feeds_matmul: bool = False,
) -> torch.Tensor:
    """With `routing` it gives a row for each pair, from a row for each token or for each pair."""
    num_rows = routing.pair_experts.numel() if routing else len(rows)
    # What an activation gives is only ever read by a matmul, or gates what is.
    feeds_matmul = only_feeds_matmul or weight.activation != "none"
    output = step.empty(num_rows, weight.num_outputs, dtype=step.dtype if feeds_matmul else torch.float32)
    if not weight.num_outputs:
        return output
    rows = (
        normalised(step, rows, weight.norm, step.dtype) if weight.norm else converted(step, rows, step.dtype)
    )
    deltas, up_values = linear_deltas(step, rows, weight), None
    if weight.up_parts and not weight.fuses_up_proj:
        up_proj = CudaLinear(weight.up_parts, (), None, "none", 1.0, None, ())
        up_values = step.empty(*output.shape)
        up_deltas = _columns_from(deltas, weight.num_outputs)
        _multiply(step, rows, up_proj, up_values, up_deltas, None, None, routing)
        weight = replace(weight, up_parts=())
    _multiply(step, rows, weight, output, deltas, up_values, residual, routing)
    return output


def route(step: StepContext, logits: torch.Tensor, spec: RouterSpec) -> CudaRouting:
    num_rows, padded_experts = len(logits), padded_dim(spec.num_experts)
    routing = CudaRouting(
        pair_experts=step.empty(num_rows, spec.top_k, dtype=torch.int32),
        pair_weights=step.empty(num_rows, spec.top_k),
        expert_counts=step.empty(spec.num_experts, dtype=torch.int32).zero_(),
        expert_pairs=step.empty(spec.num_experts, num_rows, dtype=torch.int32),
    )
    tile_rows = rows_per_program(padded_experts, numbers_per_program=32)
    route_tokens[(cdiv(num_rows, tile_rows),)](
        logits=logits,
        selection_bias=spec.selection_bias,
        expert_scales=spec.expert_scales,
        num_rows=step.rows.count,
        max_pairs_per_expert=num_rows,
        num_experts=spec.num_experts,
        padded_experts=padded_experts,
        top_k=spec.top_k,
        scoring=spec.scoring,
        renormalize=spec.renormalize,
        num_groups=spec.num_groups,
        top_k_groups=spec.top_k_groups,
        tile_rows=tile_rows,
        # Its reductions then need no barrier.
        num_warps=1,
        **routing._asdict(),
        **NO_FUSION,
    )
    return routing


def combine(
    step: StepContext, pair_outputs: torch.Tensor, routing: CudaRouting, residual: torch.Tensor | None
) -> torch.Tensor:
    num_rows, top_k = routing.pair_weights.shape
    output = step.empty(num_rows, pair_outputs.shape[1])
    grid, tiling = elementwise_tiling(*output.shape)
    combine_experts[grid](
        pair_outputs=pair_outputs,
        pair_weights=routing.pair_weights,
        residual=residual,
        output=output,
        num_rows=step.rows.count,
        width=output.shape[1],
        residual_stride=stride_of(residual),
        top_k=top_k,
        **tiling,
    )
    return output


def _multiply(
    step: StepContext,
    rows: torch.Tensor,
    weight: CudaLinear,
    output: torch.Tensor,
    deltas: torch.Tensor | None,
    up_values: torch.Tensor | None,
    residual: torch.Tensor | None,
    routing: CudaRouting | None,
) -> None:
    """One launch for each part."""
    up_proj, swiglu, start = NO_PROJECTION, weight.clamped_swiglu, 0
    for up_part in weight.up_parts:
        up_proj = Projection(up_part.tensors, up_part.bias, _columns_from(deltas, weight.num_outputs))
    for part in weight.parts:
        epilogue = Epilogue(
            output=_columns_from(output, start),
            output_stride=output.stride(0),
            up_values=_columns_from(up_values, start),
            scale=None if weight.scale == 1 else float(weight.scale),
            residual=_columns_from(residual, start),
            residual_stride=stride_of(residual),
            has_adapter=step.rows.has_adapter,
            lora_stride=stride_of(deltas),
            swiglu_alpha=swiglu and float(swiglu.alpha),
            swiglu_limit=swiglu and float(swiglu.limit),
        )
        kind = {"is_gated": bool(weight.up_parts), "is_dense": part.form.codes == "dense"}
        source = rows if part.input_orders is None else _reordered(step, rows, part, routing)
        arguments = {
            "source": source,
            "proj": Projection(part.tensors, part.bias, _columns_from(deltas, start)),
            "up_proj": up_proj,
            "epilogue": epilogue,
            "num_outputs": part.num_outputs,
            "form": part.form,
            "activation": weight.activation,
            **NO_FUSION,
        }
        if routing:
            num_pairs, num_experts = len(output), len(routing.expert_counts)
            tiling = expert_tiling(step.gpu, num_pairs, num_experts, **kind)
            max_row_tiles = min(num_pairs, num_pairs // tiling["tile_rows"] + num_experts)
            expert_matmul[cdiv(part.num_outputs, tiling["tile_columns"]), max_row_tiles](
                expert_counts=routing.expert_counts,
                expert_pairs=routing.expert_pairs,
                max_pairs_per_expert=routing.expert_pairs.shape[1],
                num_experts=num_experts,
                padded_experts=padded_dim(num_experts),
                pairs_per_source=num_pairs // len(source),
                **arguments,
                **tiling,
            )
        else:
            tiling = matmul_tiling(step.gpu, len(rows), part.num_outputs, **kind)
            num_tiles = cdiv(len(rows), tiling["tile_rows"]) * cdiv(part.num_outputs, tiling["tile_columns"])
            fused_matmul[(num_tiles,)](num_rows=step.rows.count, **arguments, **tiling)
        start += part.num_outputs


def _reordered(
    step: StepContext, rows: torch.Tensor, part: CudaMatrix, routing: CudaRouting | None
) -> torch.Tensor:
    output = step.empty(
        routing.pair_experts.numel() if routing else len(rows), rows.shape[1], dtype=rows.dtype
    )
    grid, tiling = elementwise_tiling(*output.shape)
    reorder_inputs[grid](
        source=rows,
        orders=part.input_orders,
        pair_experts=routing.pair_experts if routing else None,
        output=output,
        num_rows=step.rows.count,
        width=rows.shape[1],
        outputs_per_row=routing.pair_experts.shape[1] if routing else 1,
        outputs_per_source=len(output) // len(rows),
        **tiling,
    )
    return output


def _columns_from(rows: torch.Tensor | None, start: int) -> torch.Tensor | None:
    return rows if rows is None or start == 0 else rows[:, start:]
