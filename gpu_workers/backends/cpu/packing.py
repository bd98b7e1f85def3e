"""Lays weights out once, in the strips that native/tile.h reads."""

from dataclasses import dataclass

import torch
from torch.nn import functional

from gpu_workers.backends.interface import Activation, Norm, Projection
from gpu_workers.backends.quantization import to_int8
from gpu_workers.memory import untouched_zeros

STRIP_COLUMNS = 16
PANEL_COLUMNS = 64
_ARENA_BYTES = 256 << 20


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def pad_rows(tensor: torch.Tensor, step: int) -> torch.Tensor:
    """Adds rows of zeros, up to a multiple of `step`."""
    missing = -len(tensor) % step
    return functional.pad(tensor, [0, 0] * (tensor.dim() - 1) + [0, missing]) if missing else tensor


@dataclass(frozen=True)
class PackedProjection:
    # [strip, cache line, word]. Within a strip the order is pair of inputs, then column.
    words: torch.Tensor
    # Of each column, when the weights are int8.
    scales: torch.Tensor | None
    bias: torch.Tensor | None
    norm: Norm | None
    activation: Activation
    gated: bool
    inputs: int
    outputs: int


class Packer:
    """Places weights one after another in huge pages, so that prefetch runs on into the next."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._room = torch.empty(0, dtype=dtype)

    def pack(self, projection: Projection) -> PackedProjection:
        affines = [affine for affine in (projection.affine, projection.multiplier) if affine]
        outputs, inputs = projection.affine.weight.shape
        weight = _share_panels([affine.weight for affine in affines])
        weight, scales = to_int8(weight) if self._dtype == torch.int8 else (weight.to(self._dtype), None)
        per_line = 4 // self._dtype.itemsize
        if inputs % per_line:
            weight = functional.pad(weight, [0, -inputs % per_line])
        strips, pairs = len(weight) // STRIP_COLUMNS, weight.shape[1] // 2
        room = self._allocate(weight.numel())
        if outputs:
            pair = torch.int16 if self._dtype == torch.int8 else torch.int32
            by_column = weight.contiguous().view(pair).view(strips, STRIP_COLUMNS, pairs)
            room.view(pair).view(strips, pairs, STRIP_COLUMNS).copy_(by_column.transpose(1, 2))
        words = room.view(torch.int32).view(strips, weight.shape[1] // per_line, STRIP_COLUMNS)
        bias = None
        if any(affine.bias is not None for affine in affines):
            bias = _share_panels([torch.zeros(outputs) if a.bias is None else a.bias for a in affines])
        gated = projection.multiplier is not None
        return PackedProjection(
            words, scales, bias, projection.norm, projection.activation, gated, inputs, outputs
        )

    def _allocate(self, count: int) -> torch.Tensor:
        if count > len(self._room):
            memory = untouched_zeros(max(_ARENA_BYTES, count * self._dtype.itemsize))
            self._room = torch.frombuffer(memory, dtype=self._dtype)
        taken, self._room = self._room[:count], self._room[count:]
        return taken


def _share_panels(parts: list[torch.Tensor]) -> torch.Tensor:
    """Gives each part an equal run of columns in every panel."""
    run = PANEL_COLUMNS // len(parts)
    if len(parts) == 1:
        return pad_rows(parts[0], run)
    panels = round_up(len(parts[0]), run) // run
    return torch.stack([pad_rows(part, run).unflatten(0, (panels, run)) for part in parts], 1).flatten(0, 2)
