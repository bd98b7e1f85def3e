"""Lays weights out once, in the strips that native/tile.h reads."""

from dataclasses import dataclass

import torch
from torch.nn import functional

from gpu_workers.backends.cpu.allocation import lazy_zeros
from gpu_workers.layers.operations import Activation, ClampedSwiGLU, FusedLinear, Linear, Norm
from gpu_workers.weights.quantization import to_int8

STRIP_COLUMNS = 16
PANEL_COLUMNS = 64
_ARENA_BYTES = 256 << 20


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def pad_rows(tensor: torch.Tensor, step: int) -> torch.Tensor:
    """Adds rows of zeros, up to a multiple of `step`."""
    missing = -len(tensor) % step
    if not missing:
        return tensor
    return torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])])


@dataclass(frozen=True)
class CpuLinear:
    # [strip, cache line, word]. Within a strip the order is pair of inputs, then column.
    words: torch.Tensor
    # One for each column, when the weights are int8.
    scales: torch.Tensor | None
    bias: torch.Tensor | None
    norm: Norm | None
    activation: Activation
    gated: bool
    scale: float
    clamped_swiglu: ClampedSwiGLU | None
    num_inputs: int
    num_outputs: int


class Packer:
    """Places weights one after another in huge pages, so that prefetch runs on into the next."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._arena = torch.empty(0, dtype=dtype)

    def pack(self, linear: FusedLinear) -> CpuLinear:
        parts = [linear.proj, linear.up_proj] if linear.up_proj else [linear.proj]
        num_outputs, num_inputs = linear.proj.weight.shape
        weight, scales = _interleave_panels([part.weight for part in parts]), None
        if self._dtype == torch.int8:
            weight, scales = to_int8(weight)
        return CpuLinear(
            words=self._to_strips(weight.to(self._dtype)),
            scales=scales,
            bias=_pack_bias(parts),
            norm=linear.norm,
            activation=linear.activation,
            gated=linear.up_proj is not None,
            scale=linear.scale,
            clamped_swiglu=linear.clamped_swiglu,
            num_inputs=num_inputs,
            num_outputs=num_outputs,
        )

    def _to_strips(self, weight: torch.Tensor) -> torch.Tensor:
        inputs_per_line = 4 // self._dtype.itemsize
        if missing := -weight.shape[1] % inputs_per_line:
            weight = functional.pad(weight, [0, missing])
        num_strips, num_inputs = len(weight) // STRIP_COLUMNS, weight.shape[1]
        packed = self._allocate(weight.numel())
        if num_strips:
            # Viewed as integers of twice the size, each pair of inputs moves as one.
            pair_type = torch.int16 if self._dtype == torch.int8 else torch.int32
            pairs = weight.contiguous().view(pair_type).view(num_strips, STRIP_COLUMNS, num_inputs // 2)
            packed.view(pair_type).view(num_strips, num_inputs // 2, STRIP_COLUMNS).copy_(
                pairs.transpose(1, 2)
            )
        return packed.view(torch.int32).view(num_strips, num_inputs // inputs_per_line, STRIP_COLUMNS)

    def _allocate(self, count: int) -> torch.Tensor:
        if count > len(self._arena):
            self._arena = lazy_zeros((max(_ARENA_BYTES // self._dtype.itemsize, count),), self._dtype)
        allocated, self._arena = self._arena[:count], self._arena[count:]
        return allocated


def _pack_bias(parts: list[Linear]) -> torch.Tensor | None:
    if all(part.bias is None for part in parts):
        return None
    biases = [torch.zeros(len(part.weight)) if part.bias is None else part.bias for part in parts]
    return _interleave_panels(biases)


def _interleave_panels(parts: list[torch.Tensor]) -> torch.Tensor:
    """Gives each part an equal run of columns in every panel, so that a gate lies beside what it gates."""
    run = PANEL_COLUMNS // len(parts)
    if len(parts) == 1:
        return pad_rows(parts[0], run)
    num_panels = round_up(len(parts[0]), run) // run
    by_panel = [pad_rows(part, run).unflatten(0, (num_panels, run)) for part in parts]
    return torch.stack(by_panel, dim=1).flatten(0, 2)
