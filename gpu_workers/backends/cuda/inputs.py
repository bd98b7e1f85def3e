"""A batch as the kernels read it: one pinned buffer, copied to the device in one piece."""

from typing import NamedTuple

import numpy
import torch

from gpu_workers.backends.cuda.attention import SPAN_ROWS
from gpu_workers.backends.interface import Capacity
from gpu_workers.batch import Batch
from gpu_workers.block_pool import BLOCK_TOKENS, blocks_for

# Four columns of one number a row, and one of four.
_NUMBERS_PER_ROW = 8


class Inputs(NamedTuple):
    tokens: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor
    output_rows: torch.Tensor
    # Like the batch's chunks, but of at most SPAN_ROWS rows.
    spans: torch.Tensor
    tables: torch.Tensor


class InputBuffer:
    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        # A step has no more sequences than output rows.
        size = _NUMBERS_PER_ROW * (capacity.rows + 3) + capacity.output_rows * blocks_for(capacity.positions)
        self._host = torch.zeros(size, dtype=torch.int32, pin_memory=device.type == "cuda")
        self._numbers = self._host.numpy()
        self._device = torch.zeros(size, dtype=torch.int32, device=device)
        self._counts = (0, 0, 0, 0)

    def fill(self, batch: Batch, padded_rows: int | None = None) -> None:
        """The last copy must have ended. With `padded_rows`, every address and size depends on that alone."""
        chunks, tables = numpy.asarray(batch.chunks).reshape(-1, 4), numpy.asarray(batch.block_tables)
        rows = numpy.arange(len(batch.tokens))
        first_row, length, start, table = chunks.repeat(chunks[:, 1], axis=0).T
        offsets = rows - first_row
        positions = start + offsets
        slots = tables[table + positions // BLOCK_TOKENS] * BLOCK_TOKENS + positions % BLOCK_TOKENS
        spans = numpy.stack([rows, numpy.minimum(SPAN_ROWS, length - offsets), positions, table], 1)
        spans = spans[offsets % SPAN_ROWS == 0]

        # Each column starts on 16 bytes, or Triton would compile its kernels a second time.
        stride = -(-(padded_rows or len(rows)) // 4) * 4
        end = _NUMBERS_PER_ROW * stride + len(tables)
        self._numbers[: _NUMBERS_PER_ROW * stride] = 0
        self._numbers[2 * stride : 3 * stride] = -1
        for index, column in enumerate([batch.tokens, positions, slots, batch.output_rows, spans.ravel()]):
            self._numbers[index * stride : index * stride + len(column)] = column
        self._numbers[_NUMBERS_PER_ROW * stride : end] = tables
        self._device[:end].copy_(self._host[:end], non_blocking=True)
        self._counts = (
            stride,
            padded_rows or len(rows),
            padded_rows or len(batch.output_rows),
            padded_rows or len(spans),
        )

    def views(self) -> Inputs:
        stride, rows, outputs, spans = self._counts
        lengths = [rows, rows, rows, outputs, 4 * spans]
        tokens, positions, slots, output_rows, flat_spans = (
            self._device[index * stride :][:length] for index, length in enumerate(lengths)
        )
        tables = self._device[_NUMBERS_PER_ROW * stride :]
        return Inputs(tokens, positions, slots, output_rows, flat_spans.view(-1, 4), tables)
