"""Looks rows up in a table of any form."""

import triton
import triton.language as tl

from gpu_workers.backends.cuda.kernels.weight_tiles import WeightTensors, weight_tile


@triton.jit
def embed_rows(
    table: WeightTensors,
    input_order: tl.tensor,
    indices: tl.tensor,
    lora_deltas: tl.tensor,
    has_adapter: tl.tensor,
    residual: tl.tensor,
    output: tl.tensor,
    num_rows: tl.tensor,
    first_entry: tl.tensor,
    num_entries: tl.tensor,
    form: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    """An index outside this part of the table gives zeros."""
    rows = tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)[:, None]
    start = tl.program_id(1) * tile_columns
    is_row = rows < tl.load(num_rows)
    entries = tl.load(indices + rows, is_row, -1).to(tl.int64) - first_entry
    is_here = (entries >= 0) & (entries < num_entries)
    values = weight_tile(table, tl.where(is_here, entries, 0), start, form, tile_columns, tl.float32)
    columns = start + tl.arange(0, tile_columns)[None, :]
    mask = is_row & (columns < form.num_inputs)
    if input_order is not None:
        columns = tl.load(input_order + columns, columns < form.num_inputs, 0)
    offsets = rows * form.num_inputs + columns
    if lora_deltas is not None:
        values += tl.load(lora_deltas + offsets, mask & (tl.load(has_adapter + rows, is_row, 0) != 0), 0.0)
    values = tl.where(is_here, values, 0.0)
    if residual is not None:
        values += tl.load(residual + offsets, mask, 0.0)
    tl.store(output + offsets, values, mask)
