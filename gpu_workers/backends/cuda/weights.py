"""Lays weights out on the device as kernels/weight_tiles.py reads them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch.nn import functional

from gpu_workers.backends.cuda.kernels.weight_tiles import INPUT_PADDING, WeightForm, WeightTensors
from gpu_workers.layers.grouped_weight import GroupedWeight, PerGroup
from gpu_workers.layers.lora import Origin
from gpu_workers.layers.operations import Activation, ClampedSwiGLU, FusedLinear, Linear, Norm
from gpu_workers.layers.weight import UniformWeight, Weight, dense, uniform_parts
from gpu_workers.weights.quantization import INT4, to_int4, to_int8
from tokenline.errors import StartupError

_FLOAT_CODES = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2", torch.float16: "float16"}


@dataclass(frozen=True)
class CudaMatrix:
    """Outputs of one form. Experts' matrices are stacked, one after another."""

    tensors: WeightTensors
    form: WeightForm
    bias: torch.Tensor | None
    # As in GroupedWeight, with a row for each expert.
    input_orders: torch.Tensor | None
    # Of one expert.
    num_outputs: int

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors if tensor is not None)


@dataclass(frozen=True, eq=False)
class CudaLinear:
    """A FusedLinear, or one for each expert."""

    parts: tuple[CudaMatrix, ...]
    # Empty unless it is gated.
    up_parts: tuple[CudaMatrix, ...]
    norm: Norm | None
    activation: Activation
    scale: float
    clamped_swiglu: ClampedSwiGLU | None
    # Of the projection, and of the up projection if there is one. Empty if it takes no adapter.
    origins: tuple[Origin, ...]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (*self.parts, *self.up_parts))

    @property
    def num_inputs(self) -> int:
        return self.parts[0].form.num_inputs

    @property
    def num_outputs(self) -> int:
        return sum(part.num_outputs for part in self.parts)

    @property
    def fuses_up_proj(self) -> bool:
        """Whether one launch can compute both projections."""
        both = *self.parts, *self.up_parts
        if not (len(self.parts) == len(self.up_parts) == 1):
            return False
        return both[0].form == both[1].form and all(part.input_orders is None for part in both)


class Packer:
    def __init__(self, device: torch.device, compute_dtype: torch.dtype) -> None:
        self._device = device
        self._compute_dtype = compute_dtype

    def pack(self, linear: FusedLinear, dtype: torch.dtype) -> CudaLinear:
        """With a float `dtype`, quantized weights stay as they are. An integer one quantizes."""
        halves = [linear.proj, *([linear.up_proj] if linear.up_proj else [])]
        return CudaLinear(
            parts=self._pack_parts(linear.proj, dtype),
            up_parts=self._pack_parts(linear.up_proj, dtype) if linear.up_proj else (),
            norm=linear.norm,
            activation=linear.activation,
            scale=linear.scale,
            clamped_swiglu=linear.clamped_swiglu,
            origins=tuple(half.origin for half in halves) if all(half.origin for half in halves) else (),
        )

    def pack_experts(self, experts: Iterable[FusedLinear], dtype: torch.dtype) -> CudaLinear:
        packed = [self.pack(expert, dtype) for expert in experts]
        return replace(
            packed[0],
            parts=_stack([expert.parts for expert in packed]),
            up_parts=_stack([expert.up_parts for expert in packed]) if packed[0].up_parts else (),
            origins=(),
        )

    def _pack_parts(self, linear: Linear, dtype: torch.dtype) -> tuple[CudaMatrix, ...]:
        parts, start = [], 0
        for weight in uniform_parts(_convert(linear.weight, dtype)):
            bias = None if linear.bias is None else linear.bias[start : start + len(weight)]
            parts.append(self._pack_matrix(weight, bias))
            start += len(weight)
        return tuple(parts)

    def _pack_matrix(self, weight: UniformWeight, bias: torch.Tensor | None) -> CudaMatrix:
        num_outputs, num_inputs = weight.shape
        bias = None if bias is None else self._to_device(bias, torch.float32)
        if isinstance(weight, torch.Tensor):
            tensors = WeightTensors(self._to_device(weight, self._compute_dtype))
            return CudaMatrix(tensors, WeightForm(num_inputs), bias, None, num_outputs)
        levels = _levels_by_name(weight)
        # Every e4m3 is exact in float16, and sm_80 cannot read it.
        values = {
            name: self._to_device(level.values, torch.float16 if level.values.dtype in _FLOAT_CODES else None)
            for name, level in levels.items()
        }
        order = None if weight.input_order is None else self._to_device(weight.input_order[None], torch.int32)
        tensors = WeightTensors(self._pack_codes(weight), **values)
        return CudaMatrix(tensors, _form_of(weight, levels), bias, order, num_outputs)

    def _pack_codes(self, weight: GroupedWeight) -> torch.Tensor:
        codes = self._to_device(weight.codes, None)
        codes = codes if codes.dtype == torch.float16 else codes.view(torch.uint8)
        codes = functional.pad(codes, [0, -codes.shape[1] % INPUT_PADDING])
        return codes[:, ::2] | codes[:, 1::2] << 4 if weight.bits <= 4 else codes

    def _to_device(self, tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
        """Always a contiguous copy, so that nothing keeps a checkpoint's file mapped."""
        return torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=self._device).copy_(tensor)


def _convert(weight: Weight, dtype: torch.dtype) -> Weight:
    if dtype.is_floating_point:
        return weight
    if dtype == INT4:
        return to_int4(weight)
    integers, scales = to_int8(dense(weight))
    unsigned = integers.view(torch.uint8) ^ 128
    return GroupedWeight(unsigned, 8, scales=(PerGroup(scales[:, None], weight.shape[1]),), zero_point=128)


def _levels_by_name(weight: GroupedWeight) -> dict[str, PerGroup]:
    levels = dict(zip(("scales", "second_scales"), weight.scales, strict=False))
    levels |= zip(("offsets", "second_offsets"), weight.offsets, strict=False)
    return levels | ({"zero_points": weight.zero_point} if isinstance(weight.zero_point, PerGroup) else {})


def _form_of(weight: GroupedWeight, levels: dict[str, PerGroup]) -> WeightForm:
    num_inputs = weight.shape[1]
    group_sizes = {name: min(level.group_size, num_inputs) for name, level in levels.items()}
    table = bytes(entry & 255 for entry in weight.table or ())
    return WeightForm(
        num_inputs=num_inputs,
        codes=_FLOAT_CODES.get(weight.codes.dtype) or ("nibbles" if weight.bits <= 4 else "bytes"),
        run_size=math.gcd(INPUT_PADDING, *(size for size in group_sizes.values() if size < num_inputs)),
        zero_point=weight.zero_point if isinstance(weight.zero_point, int) else 0,
        has_table=bool(table),
        table_low=int.from_bytes(table[:8], "little", signed=True),
        table_high=int.from_bytes(table[8:], "little", signed=True),
    )._replace(**group_sizes)  # type: ignore[arg-type]


def _stack(parts_by_expert: list[tuple[CudaMatrix, ...]]) -> tuple[CudaMatrix]:
    matrices = [parts[0] for parts in parts_by_expert]
    if any(len(parts) > 1 for parts in parts_by_expert) or len({matrix.form for matrix in matrices}) > 1:
        raise StartupError(
            "The experts of one layer are quantized in ways that cannot run together, "
            "as when only some of them are quantized."
        )
    first, device = matrices[0], matrices[0].tensors.codes.device
    by_field = zip(*(matrix.tensors for matrix in matrices), strict=True)
    no_bias = torch.zeros(first.num_outputs, device=device)
    in_order = torch.arange(first.form.num_inputs, dtype=torch.int32, device=device)[None]
    stacked = replace(
        first,
        tensors=WeightTensors(*(_join(tensors, None) for tensors in by_field)),
        bias=_join([matrix.bias for matrix in matrices], no_bias),
        input_orders=_join([matrix.input_orders for matrix in matrices], in_order),
    )
    return (stacked,)


def _join(tensors: Iterable[torch.Tensor | None], default: torch.Tensor | None) -> torch.Tensor | None:
    """None if all are. Otherwise `default` stands in for those that are."""
    tensors = list(tensors)
    if all(tensor is None for tensor in tensors):
        return None
    return torch.cat([default if tensor is None else tensor for tensor in tensors])  # type: ignore[misc]
