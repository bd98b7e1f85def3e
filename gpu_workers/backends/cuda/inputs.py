"""A batch as the kernels read it: one pinned buffer, copied to the device in one piece."""

from typing import NamedTuple

import numpy
import torch

from gpu_workers.backends.cuda.attention import MAX_SPAN_ROWS
from gpu_workers.backends.interface import BatchLimits
from gpu_workers.batch import Batch
from gpu_workers.kv_cache.spec import BLOCK_SIZE, blocks_for


class DeviceBatch(NamedTuple):
    input_ids: torch.Tensor
    positions: torch.Tensor
    # -1 for a row that only pads the batch.
    slot_mapping: torch.Tensor
    logits_indices: torch.Tensor
    # A span is a piece of a chunk, of at most MAX_SPAN_ROWS rows.
    span_first_rows: torch.Tensor
    span_num_rows: torch.Tensor
    span_first_positions: torch.Tensor
    span_block_table_starts: torch.Tensor
    block_tables: torch.Tensor


# Each of these has at most one number for each row. The block tables come after them.
_COLUMNS = DeviceBatch._fields[:-1]
# Each column starts on 16 bytes, or Triton would compile its kernels a second time.
_ALIGNMENT = 4


class InputBuffer:
    def __init__(self, limits: BatchLimits, device: torch.device) -> None:
        # A step has no more sequences than rows of logits.
        block_table_size = limits.max_num_logits * blocks_for(limits.max_model_len)
        size = len(_COLUMNS) * _aligned(limits.max_num_tokens) + block_table_size
        self._host = torch.zeros(size, dtype=torch.int32, pin_memory=device.type == "cuda")
        self._host_array = self._host.numpy()
        self._device = torch.zeros(size, dtype=torch.int32, device=device)
        self._places: dict[str, slice] = {}

    def fill(self, batch: Batch, padded_rows: int | None = None) -> None:
        """The last copy must have ended. With `padded_rows`, every address and size depends on that alone."""
        columns = _columns_of(batch)
        stride = _aligned(padded_rows or len(batch.input_ids))
        for index, name in enumerate(_COLUMNS):
            start, values = index * stride, columns[name]
            self._host_array[start : start + stride] = -1 if name == "slot_mapping" else 0
            self._host_array[start : start + len(values)] = values
            self._places[name] = slice(start, start + (padded_rows or len(values)))
        tables_start = len(_COLUMNS) * stride
        end = tables_start + len(batch.block_tables)
        self._host_array[tables_start:end] = batch.block_tables
        self._places["block_tables"] = slice(tables_start, None)
        self._device[:end].copy_(self._host[:end], non_blocking=True)

    def device_batch(self) -> DeviceBatch:
        return DeviceBatch(**{name: self._device[place] for name, place in self._places.items()})


def _aligned(count: int) -> int:
    return -(-count // _ALIGNMENT) * _ALIGNMENT


def _columns_of(batch: Batch) -> dict[str, numpy.ndarray]:
    query_start_loc = numpy.asarray(batch.query_start_loc)
    chunk_lengths = numpy.diff(query_start_loc)
    rows = numpy.arange(len(batch.input_ids))
    # These have one entry for each row.
    offsets = rows - query_start_loc[:-1].repeat(chunk_lengths)
    rows_to_chunk_end = chunk_lengths.repeat(chunk_lengths) - offsets
    positions = numpy.asarray(batch.first_positions).repeat(chunk_lengths) + offsets
    table_starts = numpy.asarray(batch.block_table_starts).repeat(chunk_lengths)
    blocks = numpy.asarray(batch.block_tables)[table_starts + positions // BLOCK_SIZE]
    starts_span = offsets % MAX_SPAN_ROWS == 0
    return {
        "input_ids": numpy.asarray(batch.input_ids),
        "positions": positions,
        "slot_mapping": blocks * BLOCK_SIZE + positions % BLOCK_SIZE,
        "logits_indices": numpy.asarray(batch.logits_indices),
        "span_first_rows": rows[starts_span],
        "span_num_rows": numpy.minimum(MAX_SPAN_ROWS, rows_to_chunk_end[starts_span]),
        "span_first_positions": positions[starts_span],
        "span_block_table_starts": table_starts[starts_span],
    }
