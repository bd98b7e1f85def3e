"""Launches the kernels that give what each row's adapter adds to a matmul or an embedding."""

import torch
import triton.language as tl
from triton import cdiv

from gpu_workers.backends.cuda.kernels.lora import (
    SEGMENT_INPUTS,
    TILE_ROWS,
    LoraTiles,
    lora_expand,
    lora_look_up,
    lora_shrink,
)
from gpu_workers.backends.cuda.lora_packing import padded_rank
from gpu_workers.backends.cuda.step_context import StepContext
from gpu_workers.backends.cuda.tilings import NO_FUSION
from gpu_workers.backends.cuda.weights import CudaLinear

# Programs beyond those for full tiles, since each adapter may have a tile that is not.
_SPARE_TILE_PROGRAMS = 16
_RANK_PROGRAMS = 4
_TILE_COLUMNS = 128
_KERNEL_TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


def linear_deltas(step: StepContext, rows: torch.Tensor, weight: CudaLinear) -> torch.Tensor | None:
    """The up projection's columns follow the gate's. None if no row can have any."""
    site = step.survey.lora_site_indices.get(weight)
    if site is None or not step.max_lora_rank:
        return None
    num_segments = cdiv(weight.num_inputs, SEGMENT_INPUTS)
    num_modules = len({outputs.module for origin in weight.origins for outputs in origin})
    partials = step.empty(len(rows), num_segments, num_modules * padded_rank(step.max_lora_rank))
    lora_shrink[_num_tile_programs(len(rows)), _RANK_PROGRAMS, num_segments](
        source=rows,
        tiles=_tiles(step),
        partials=partials,
        site=site,
        max_ranks=partials.shape[2],
        num_inputs=weight.num_inputs,
        **NO_FUSION,
    )
    return _expand(step, partials, site, len(weight.origins) * weight.num_outputs)


def embedding_deltas(step: StepContext, module: str, shard: range, width: int) -> torch.Tensor | None:
    site = step.survey.lora_site_indices.get(module)
    if site is None or not step.max_lora_rank:
        return None
    partials = step.empty(step.max_rows, 1, padded_rank(step.max_lora_rank))
    lora_look_up[(_num_tile_programs(step.max_rows),)](
        indices=step.inputs.input_ids,
        tiles=_tiles(step),
        partials=partials,
        site=site,
        max_ranks=partials.shape[2],
        first_entry=shard.start,
        num_entries=len(shard),
        dtype=_KERNEL_TYPES[step.dtype],
        **NO_FUSION,
    )
    return _expand(step, partials, site, width)


def _expand(step: StepContext, partials: torch.Tensor, site: int, num_outputs: int) -> torch.Tensor:
    num_rows, num_segments, max_ranks = partials.shape
    deltas = step.empty(num_rows, num_outputs)
    lora_expand[_num_tile_programs(num_rows), cdiv(num_outputs, _TILE_COLUMNS)](
        partials=partials,
        tiles=_tiles(step),
        deltas=deltas,
        site=site,
        max_ranks=max_ranks,
        num_outputs=num_outputs,
        num_segments=num_segments,
        dtype=_KERNEL_TYPES[step.dtype],
        tile_columns=_TILE_COLUMNS,
        num_stages=1,
        **NO_FUSION,
    )
    return deltas


def _tiles(step: StepContext) -> LoraTiles:
    tiles = step.rows.lora_tiles
    return tiles._replace(tiles=tiles.tiles.view(torch.int64))


def _num_tile_programs(num_rows: int) -> int:
    return min(num_rows, num_rows // TILE_ROWS + _SPARE_TILE_PROGRAMS)
