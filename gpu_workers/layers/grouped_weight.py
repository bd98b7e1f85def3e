"""The one form that holds every quantized format's weights without loss. Each file format is read into it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

# Integer codes share a scale in groups of this many inputs, or of a multiple.
MIN_GROUP_SIZE = 16
FLOAT_CODE_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float16)
_FACTOR_TYPES = (torch.uint8, torch.int8, torch.float8_e4m3fn, torch.float16, torch.bfloat16, torch.float32)

Outputs = slice | torch.Tensor


@dataclass(frozen=True, eq=False)
class PerGroup:
    """A number for each output and each run of `group_size` inputs. The last run may be short."""

    # [outputs, groups], in the type that the file has.
    values: torch.Tensor
    group_size: int

    def expand(self, num_inputs: int) -> torch.Tensor:
        return self.values.float()[:, torch.arange(num_inputs) // self.group_size]


@dataclass(frozen=True, eq=False)
class GroupedWeight:
    """weight = product(scales) * (value(code) - zero_point) + product(offsets).

    A code's value is `table[code]`, or else the code itself.
    """

    # [outputs, inputs]. Unsigned integers below 2**bits, one in each uint8; or one of FLOAT_CODE_TYPES.
    codes: torch.Tensor
    bits: int
    # At most two levels each: a K-quant has a float for 256 inputs, and a small integer for 16 or 32.
    scales: tuple[PerGroup, ...] = ()
    offsets: tuple[PerGroup, ...] = ()
    # One for all, or uint8 values for each group.
    zero_point: int | PerGroup = 0
    # For 4-bit codes: 16 integers from -128 to 127.
    table: tuple[int, ...] | None = None
    # Column j of `codes` multiplies input `input_order[j]`. Groups are runs of columns.
    input_order: torch.Tensor | None = None

    def __post_init__(self) -> None:
        num_outputs, num_inputs = self.shape
        if self.has_float_codes:
            assert self.bits == 8 * self.codes.dtype.itemsize and not (self.offsets or self.table)
            assert self.zero_point == 0
        else:
            assert self.codes.dtype == torch.uint8 and 2 <= self.bits <= 8
        assert self.table is None or (len(self.table) == 16 and self.bits == 4 and self.zero_point == 0)
        assert len(self.scales) <= 2 and len(self.offsets) <= 2
        for level in self.levels():
            assert level.values.shape == (num_outputs, -(-num_inputs // level.group_size))
            assert level.values.dtype in _FACTOR_TYPES
            assert level.group_size % MIN_GROUP_SIZE == 0 or level.group_size >= num_inputs

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def has_float_codes(self) -> bool:
        return self.codes.dtype in FLOAT_CODE_TYPES

    def levels(self) -> list[PerGroup]:
        zero_points = [self.zero_point] if isinstance(self.zero_point, PerGroup) else []
        return [*self.scales, *self.offsets, *zero_points]

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, outputs: Outputs) -> "GroupedWeight":
        return combine_outputs([self], lambda tensors: tensors[0][outputs])

    def has_form_of(self, other: "GroupedWeight") -> bool:
        """Whether their outputs can be put together in one weight."""
        if self._form() != other._form():
            return False
        if self.input_order is None or other.input_order is None:
            return self.input_order is other.input_order
        return torch.equal(self.input_order, other.input_order)

    def dequantize(self) -> torch.Tensor:
        """In float32, with the inputs in their own order."""
        num_inputs = self.shape[1]
        values = (torch.tensor(self.table)[self.codes.long()] if self.table else self.codes).float()
        zero = self.zero_point
        values = values - (zero.expand(num_inputs) if isinstance(zero, PerGroup) else zero)
        if self.scales:
            values *= _product(self.scales, num_inputs)
        if self.offsets:
            values += _product(self.offsets, num_inputs)
        return values if self.input_order is None else values[:, self.input_order.argsort()]

    def _form(self) -> tuple[object, ...]:
        levels = [(level.values.dtype, level.group_size) for level in self.levels()]
        zero = self.zero_point if isinstance(self.zero_point, int) else None
        return self.codes.dtype, self.bits, self.table, len(self.scales), len(self.offsets), zero, levels


def combine_outputs(
    weights: Sequence[GroupedWeight], combine: Callable[[list[torch.Tensor]], torch.Tensor]
) -> GroupedWeight:
    """Of weights with one form. `combine` selects, joins or pads the rows of each of their tensors."""

    def combine_levels(levels: Sequence[PerGroup]) -> PerGroup:
        return replace(levels[0], values=combine([level.values for level in levels]))

    zero_points = [weight.zero_point for weight in weights if isinstance(weight.zero_point, PerGroup)]
    return replace(
        weights[0],
        codes=combine([weight.codes for weight in weights]),
        scales=tuple(map(combine_levels, zip(*(weight.scales for weight in weights), strict=True))),
        offsets=tuple(map(combine_levels, zip(*(weight.offsets for weight in weights), strict=True))),
        zero_point=combine_levels(zero_points) if zero_points else weights[0].zero_point,
    )


def _product(levels: tuple[PerGroup, ...], num_inputs: int) -> torch.Tensor:
    product = levels[0].expand(num_inputs)
    return product * levels[1].expand(num_inputs) if len(levels) > 1 else product
