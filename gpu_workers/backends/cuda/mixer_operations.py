"""Launches the kernels that look at earlier tokens: attention, convolutions and the delta rule."""

import torch
from triton import cdiv, next_power_of_2

from gpu_workers.backends.cuda.attention_plan import PlanLimits
from gpu_workers.backends.cuda.kernels import recurrent
from gpu_workers.backends.cuda.kernels.arithmetic import INTERPRETED
from gpu_workers.backends.cuda.kernels.attention import attend_segments, fold_segments
from gpu_workers.backends.cuda.kernels.rotary import rotate_and_cache
from gpu_workers.backends.cuda.row_operations import converted
from gpu_workers.backends.cuda.step_context import StepContext
from gpu_workers.backends.cuda.tilings import (
    NO_FUSION,
    attention_programs_per_item,
    attention_tiling,
    padded_dim,
    rows_per_program,
    warps_for,
)
from gpu_workers.layers.operations import AttentionSpec, ConvSpec, DeltaRuleSpec

_CONV_TILE_ROWS, _CONV_TILE_COLUMNS = (64, 256) if INTERPRETED else (16, 64)
# With one warp, a row's sums over the keys need no barrier.
_DELTA_TILE_VALUES = 64 if INTERPRETED else 8


def attention(step: StepContext, qkv: torch.Tensor, spec: AttentionSpec) -> torch.Tensor:
    step.on_layer()
    output = step.empty(len(qkv), spec.num_heads * spec.head_dim, dtype=step.dtype)
    if spec.num_kv_heads == 0:
        return output
    kind = step.survey.kind_of(spec)
    plan, (key_cache, value_cache) = step.inputs.attention[kind], step.cache.layers[spec.cache_index]
    queries = _rotate_and_cache(step, converted(step, qkv, torch.float32), spec, plan.slot_mapping)
    tiling = attention_tiling(step.gpu, spec.head_dim, kind.queries_per_kv)
    programs_per_item = attention_programs_per_item(spec.num_kv_heads, spec.head_dim)
    items_at_once = step.gpu.num_programs_to_fill(programs_per_item)
    span_rows, _, max_partials = PlanLimits.of(step.gpu, kind)
    num_scratch = items_at_once * span_rows
    shared = {
        "sinks": spec.sinks,
        "partial_scores": step.empty(max_partials, spec.num_heads, 2),
        "partial_values": step.empty(max_partials + num_scratch, spec.num_heads, spec.head_dim),
        "output": output,
        "head_dim": spec.head_dim,
        **NO_FUSION,
    }
    attend_segments[programs_per_item, items_at_once](
        first_scratch=max_partials,
        queries=queries,
        key_cache=key_cache,
        value_cache=value_cache,
        block_tables=step.inputs.block_tables,
        items=plan.items,
        num_items=plan.num_items,
        scale=float(spec.scale),
        sliding_window=spec.sliding_window,
        num_kv_heads=spec.num_kv_heads,
        queries_per_kv=kind.queries_per_kv,
        **shared,
        **tiling,
    )
    tile_heads = rows_per_program(tiling["padded_head_dim"], numbers_per_program=512)
    head_tiles = cdiv(spec.num_heads, tile_heads)
    fold_segments[head_tiles, min(len(qkv), step.gpu.num_programs_to_fill(head_tiles, 8))](
        folds=plan.folds,
        num_folds=plan.num_folds,
        num_heads=spec.num_heads,
        padded_head_dim=tiling["padded_head_dim"],
        tile_heads=tile_heads,
        **shared,
    )
    return output


def _rotate_and_cache(
    step: StepContext, qkv: torch.Tensor, spec: AttentionSpec, slot_mapping: torch.Tensor
) -> torch.Tensor:
    queries = step.empty(len(qkv), spec.num_heads * spec.head_dim, dtype=step.dtype)
    key_cache, value_cache = step.cache.layers[spec.cache_index]
    queries_per_kv, padded_head_dim = spec.num_heads // spec.num_kv_heads, padded_dim(spec.head_dim)
    numbers_per_row = next_power_of_2(queries_per_kv) * padded_head_dim
    tile_rows = rows_per_program(numbers_per_row)
    rotate_and_cache[cdiv(len(qkv), tile_rows), spec.num_kv_heads](
        qkv=qkv,
        q_norm_weight=spec.q_norm and spec.q_norm.weight,
        k_norm_weight=spec.k_norm and spec.k_norm.weight,
        v_norm_weight=spec.v_norm and spec.v_norm.weight,
        rotary_table=spec.rotary_table,
        query_scales=spec.query_scales,
        positions=step.inputs.positions,
        slot_mapping=slot_mapping,
        queries=queries,
        key_cache=key_cache,
        value_cache=value_cache,
        num_rows=step.rows.count,
        q_eps=spec.q_norm and float(spec.q_norm.eps),
        k_eps=spec.k_norm and float(spec.k_norm.eps),
        v_eps=spec.v_norm and float(spec.v_norm.eps),
        shares_kv=spec.shares_kv,
        num_kv_heads=spec.num_kv_heads,
        queries_per_kv=queries_per_kv,
        padded_queries_per_kv=next_power_of_2(queries_per_kv),
        head_dim=spec.head_dim,
        padded_head_dim=padded_head_dim,
        half_rotary_dim=0 if spec.rotary_table is None else spec.rotary_table.shape[1] // 2,
        tile_rows=tile_rows,
        num_warps=warps_for(2 * numbers_per_row),
        **NO_FUSION,
    )
    return queries


def causal_conv(step: StepContext, rows: torch.Tensor, spec: ConvSpec) -> torch.Tensor:
    step.on_layer()
    output, column_tiles = step.empty(*rows.shape), cdiv(rows.shape[1], _CONV_TILE_COLUMNS)
    recurrent.causal_conv[column_tiles, min(len(rows), step.gpu.num_programs_to_fill(column_tiles, 16))](
        source=rows,
        weight=spec.weight,
        bias=spec.bias,
        states=step.cache.states[spec.state_index],
        chunks=step.inputs.chunks,
        output=output,
        source_stride=rows.stride(0),
        width=rows.shape[1],
        num_taps=len(spec.weight),
        activation=spec.activation,
        tile_rows=_CONV_TILE_ROWS,
        tile_columns=_CONV_TILE_COLUMNS,
        **NO_FUSION,
    )
    return output


def gated_delta_rule(
    step: StepContext, qkv: torch.Tensor, gates: torch.Tensor, spec: DeltaRuleSpec
) -> torch.Tensor:
    output = step.empty(len(qkv), spec.num_value_heads * spec.value_dim)
    programs_per_chunk = spec.num_value_heads * cdiv(spec.value_dim, _DELTA_TILE_VALUES)
    if programs_per_chunk:
        grid = programs_per_chunk, min(len(qkv), step.gpu.num_programs_to_fill(programs_per_chunk, 32))
        recurrent.gated_delta_rule[grid](
            qkv=converted(step, qkv, torch.float32),
            gates=gates,
            decay_rates=spec.decay_rates,
            dt_bias=spec.dt_bias,
            states=step.cache.states[spec.state_index],
            chunks=step.inputs.chunks,
            output=output,
            gates_stride=gates.stride(0),
            output_scale=spec.key_dim**-0.5,
            num_key_heads=spec.num_key_heads,
            num_value_heads=spec.num_value_heads,
            key_dim=spec.key_dim,
            padded_key_dim=padded_dim(spec.key_dim),
            value_dim=spec.value_dim,
            tile_values=_DELTA_TILE_VALUES,
            num_warps=1,
            **NO_FUSION,
        )
    return output
