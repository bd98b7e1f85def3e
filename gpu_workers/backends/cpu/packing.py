"""Lays weights out once, in the panels that the matmul kernels read."""

from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch.nn import functional

from gpu_workers.backends.cpu.allocation import lazy_zeros
from gpu_workers.backends.cpu.grouped_packing import GroupedLayout, pack_grouped
from gpu_workers.backends.cpu.panels import STRIP_COLUMNS, interleave_panels
from gpu_workers.layers.grouped_weight import GroupedWeight, combine_outputs
from gpu_workers.layers.lora import Origin, select_origin
from gpu_workers.layers.operations import Activation, ClampedSwiGLU, FusedLinear, Linear, Norm
from gpu_workers.layers.weight import dense, have_one_form, uniform_parts
from gpu_workers.weights.quantization import INT4, to_int4, to_int8

_ARENA_BYTES = 256 << 20


@dataclass(frozen=True)
class PackedMatrix:
    # [strip, cache line, word]. Without a layout, the order in a strip is pair of inputs, then column.
    words: torch.Tensor
    # One for each column, when the weights are int8.
    scales: torch.Tensor | None
    layout: GroupedLayout | None
    bias: torch.Tensor | None
    num_outputs: int
    # One, or those of a gate and what it gates.
    origins: tuple[Origin, ...]

    @property
    def nbytes(self) -> int:
        return self.words.nbytes + (0 if self.scales is None else self.scales.nbytes)

    @property
    def kernel(self) -> str:
        if self.layout is None:
            return "dense"
        return "float codes" if self.layout.code_type.startswith("float") else "integer codes"


@dataclass(frozen=True)
class CpuLinear:
    # One for each run of outputs that has a form of its own.
    parts: list[PackedMatrix]
    norm: Norm | None
    activation: Activation
    # Its panels hold both gate_proj and up_proj.
    gated: bool
    # If it is gated, but the two cannot share panels.
    up_proj: "CpuLinear | None"
    scale: float
    clamped_swiglu: ClampedSwiGLU | None
    num_inputs: int
    num_outputs: int

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts) + (self.up_proj.nbytes if self.up_proj else 0)

    @property
    def kernels(self) -> tuple[str, ...]:
        """Those that it runs, in order."""
        return (*(self.up_proj.kernels if self.up_proj else ()), *(part.kernel for part in self.parts))


class Packer:
    """Places weights one after another in huge pages, so that prefetch runs on into the next."""

    def __init__(self) -> None:
        self._arena = torch.empty(0, dtype=torch.uint8)

    def pack(self, linear: FusedLinear, dtype: torch.dtype) -> CpuLinear:
        """In bf16, quantized weights stay as they are. An integer `dtype` quantizes."""
        up_proj = linear.up_proj and _convert(linear.up_proj, dtype)
        return self._pack(replace(linear, proj=_convert(linear.proj, dtype), up_proj=up_proj), dtype)

    def _pack(self, linear: FusedLinear, dtype: torch.dtype) -> CpuLinear:
        proj, up_proj = linear.proj, linear.up_proj
        shares_panels = up_proj is not None and _can_share_panels(proj, up_proj)
        separate_up = None
        if up_proj and not shares_panels:
            separate_up = self._pack(FusedLinear(up_proj, linear.norm), dtype)
        matrices = [[proj, up_proj]] if up_proj and shares_panels else [[part] for part in _split(proj)]
        num_outputs, num_inputs = proj.weight.shape
        return CpuLinear(
            parts=[self._pack_matrix(halves, dtype) for halves in matrices],
            norm=linear.norm,
            activation=linear.activation,
            gated=shares_panels,
            up_proj=separate_up,
            scale=linear.scale,
            clamped_swiglu=linear.clamped_swiglu,
            num_inputs=num_inputs,
            num_outputs=num_outputs,
        )

    def _pack_matrix(self, halves: list[Linear], dtype: torch.dtype) -> PackedMatrix:
        """Of one weight, or of a gate and what it gates."""
        scales = layout = None
        if grouped := [half.weight for half in halves if isinstance(half.weight, GroupedWeight)]:
            words, layout = pack_grouped(combine_outputs(grouped, interleave_panels), self._allocate)
        else:
            weight = interleave_panels([dense(half.weight) for half in halves])
            if dtype == torch.int8:
                weight, scales = to_int8(weight)
            words = self._to_strips(weight.to(dtype))
        origins = tuple(half.origin for half in halves)
        return PackedMatrix(words, scales, layout, _pack_bias(halves), len(halves[0].weight), origins)

    def _to_strips(self, weight: torch.Tensor) -> torch.Tensor:
        inputs_per_line = 4 // weight.dtype.itemsize
        if missing := -weight.shape[1] % inputs_per_line:
            weight = functional.pad(weight, [0, missing])
        num_strips, num_inputs = len(weight) // STRIP_COLUMNS, weight.shape[1]
        packed = self._allocate(weight.nbytes)
        if num_strips:
            # Viewed as integers of twice the size, each pair of inputs moves as one.
            pair_type = torch.int16 if weight.dtype == torch.int8 else torch.int32
            pairs = weight.contiguous().view(pair_type).view(num_strips, STRIP_COLUMNS, num_inputs // 2)
            packed.view(pair_type).view(num_strips, num_inputs // 2, STRIP_COLUMNS).copy_(
                pairs.transpose(1, 2)
            )
        return packed.view(torch.int32).view(num_strips, num_inputs // inputs_per_line, STRIP_COLUMNS)

    def _allocate(self, num_bytes: int) -> torch.Tensor:
        if num_bytes > len(self._arena):
            self._arena = lazy_zeros((max(_ARENA_BYTES, num_bytes),), torch.uint8)
        allocated, self._arena = self._arena[:num_bytes], self._arena[num_bytes:]
        return allocated


def _convert(linear: Linear, dtype: torch.dtype) -> Linear:
    if dtype.is_floating_point:
        return linear
    return replace(linear, weight=to_int4(linear.weight) if dtype == INT4 else dense(linear.weight))


def _can_share_panels(gate_proj: Linear, up_proj: Linear) -> bool:
    # Two orders of inputs may be equal in one expert and not in the next, and experts must be alike.
    is_reordered = isinstance(gate_proj.weight, GroupedWeight) and gate_proj.weight.input_order is not None
    return have_one_form(gate_proj.weight, up_proj.weight) and not is_reordered


def _split(linear: Linear) -> list[Linear]:
    parts = uniform_parts(linear.weight)
    if len(parts) == 1:
        return [replace(linear, weight=parts[0])]
    ends = accumulate(map(len, parts))
    return [
        Linear(
            part,
            None if linear.bias is None else linear.bias[end - len(part) : end],
            select_origin(linear.origin, range(end - len(part), end)),
        )
        for part, end in zip(parts, ends, strict=True)
    ]


def _pack_bias(halves: list[Linear]) -> torch.Tensor | None:
    if all(half.bias is None for half in halves):
        return None
    biases = [torch.zeros(len(half.weight)) if half.bias is None else half.bias for half in halves]
    return interleave_panels(biases)
