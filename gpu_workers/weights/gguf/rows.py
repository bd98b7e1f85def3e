"""Reads chosen rows of a GGUF tensor. The file is never mapped, since mapped pages count as resident."""

import math
import os

import numpy as np
import torch
from numpy.typing import NDArray

from gpu_workers.layers.grouped_weight import GroupedWeight, combine_outputs
from gpu_workers.layers.weight import UniformWeight
from gpu_workers.weights.gguf.blocks import Bytes, decode
from tokenline.errors import StartupError
from tokenline.runtime.gguf.header import GgufTensor

Indices = NDArray[np.int64]

# Weights in a piece. Its temporaries then stay in the processor's cache, and add nothing to the peak memory.
_PIECE_SIZE = 1 << 20


def read_rows(tensor: GgufTensor, rows: Indices) -> UniformWeight:
    """Rows are counted through all dimensions but the last, and come in the order given."""
    rows_per_piece = max(1, _PIECE_SIZE // tensor.shape[-1])
    try:
        with tensor.path.open("rb", buffering=0) as file:

            def read_piece(start: int) -> UniformWeight:
                piece = rows[start : start + rows_per_piece]
                return decode(tensor.type, _read_bytes(file.fileno(), tensor, piece))

            if len(rows) <= rows_per_piece:
                return read_piece(0)
            weight = _empty_like(read_piece(len(rows)), len(rows))
            for start in range(0, len(rows), rows_per_piece):
                for whole, part in zip(_tensors(weight), _tensors(read_piece(start)), strict=True):
                    whole[start : start + len(part)] = part
            return weight
    except OSError as error:
        raise StartupError(f"Cannot read {tensor.path}: {error}") from error


def _read_bytes(descriptor: int, tensor: GgufTensor, rows: Indices) -> Bytes:
    row_bytes = tensor.num_bytes // math.prod(tensor.shape[:-1])
    ascending = np.sort(rows)
    data = np.empty((len(rows), row_bytes), np.uint8)
    run_starts = np.flatnonzero(np.diff(ascending, prepend=-2) != 1).tolist()
    for start, end in zip(run_starts, [*run_starts[1:], len(rows)], strict=False):
        unfilled = data[start:end].reshape(-1).data
        position = tensor.offset + int(ascending[start]) * row_bytes
        while unfilled:
            if not (num_read := os.preadv(descriptor, [unfilled], position)):
                raise StartupError(f"The GGUF file {tensor.path} was truncated while it was being loaded.")
            unfilled, position = unfilled[num_read:], position + num_read
    return data if np.array_equal(rows, ascending) else data[np.searchsorted(ascending, rows)]


def _empty_like(weight: UniformWeight, num_rows: int) -> UniformWeight:
    def empty(tensors: list[torch.Tensor]) -> torch.Tensor:
        return tensors[0].new_empty(num_rows, tensors[0].shape[1])

    return combine_outputs([weight], empty) if isinstance(weight, GroupedWeight) else empty([weight])


def _tensors(weight: UniformWeight) -> list[torch.Tensor]:
    if isinstance(weight, GroupedWeight):
        return [weight.codes, *(level.values for level in weight.levels())]
    return [weight]
