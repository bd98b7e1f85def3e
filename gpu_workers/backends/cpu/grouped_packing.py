"""Lays a grouped weight out as native/packed_weight.h and native/integer_codes.h describe."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch.nn import functional

from gpu_workers.backends.cpu.panels import LINE_BYTES, PANEL_COLUMNS, STRIP_COLUMNS, round_up
from gpu_workers.layers.grouped_weight import GroupedWeight, PerGroup

_BLOCK_INPUTS = 32
_PANEL_STRIPS = PANEL_COLUMNS // STRIP_COLUMNS
# Codes are packed this many at a time, which keeps the steps between in the processor's cache.
_CODES_PER_PIECE = 1 << 20
# For each group size, the widths of code that there is a kernel for.
_STORED_BITS = {32: (4, 5, 8), 16: (2, 3, 4, 6, 8)}


@dataclass(frozen=True)
class LevelLayout:
    # A NumberType of the kernels.
    type: str
    group_size: int
    start: int


@dataclass(frozen=True)
class GroupedLayout:
    """The kernels read these fields by name, into a GroupedFormat."""

    code_type: str
    num_inputs: int
    group_size: int
    scales: list[LevelLayout]
    offsets: list[LevelLayout]
    zero_points: list[LevelLayout]
    centre: int
    zero_point: int
    table: list[int]
    input_order: torch.Tensor | None
    codes_start: int
    strip_bytes: int


@dataclass(frozen=True)
class _Coding:
    code_type: str
    bits: int
    group_size: int
    centre: int = 0


def pack_grouped(
    weight: GroupedWeight, allocate: Callable[[int], torch.Tensor]
) -> tuple[torch.Tensor, GroupedLayout]:
    """`weight` has whole panels, and `allocate` gives bytes. Returns [strip, cache line, word]."""
    weight = _without_unsupported_table(weight)
    num_panels, num_inputs = len(weight) // PANEL_COLUMNS, weight.shape[1]
    coding = _choose_coding(weight)
    level_bytes: list[torch.Tensor] = []

    def lay_out(levels: tuple[PerGroup, ...]) -> list[LevelLayout]:
        layouts = []
        for level in sorted(levels, key=lambda level: -level.group_size):
            number_type, numbers = _pack_level(level.values)
            layouts.append(
                LevelLayout(number_type, level.group_size, sum(one.shape[1] for one in level_bytes))
            )
            level_bytes.append(numbers)
        return layouts

    zero = weight.zero_point
    scales, offsets = lay_out(weight.scales), lay_out(weight.offsets)
    zero_points = lay_out((zero,) if isinstance(zero, PerGroup) else ())
    levels_end = sum(one.shape[1] for one in level_bytes)
    codes_start = round_up(levels_end, _PANEL_STRIPS * LINE_BYTES)
    strip_bytes = round_up(num_inputs, _BLOCK_INPUTS) * STRIP_COLUMNS * coding.bits // 8
    panel_bytes = codes_start + _PANEL_STRIPS * strip_bytes

    panels = allocate(num_panels * panel_bytes).view(num_panels, panel_bytes)
    if level_bytes:
        panels[:, :levels_end] = torch.cat(level_bytes, dim=1)
    _pack_codes(weight, coding.bits, panels[:, codes_start:])
    layout = GroupedLayout(
        code_type=coding.code_type,
        num_inputs=num_inputs,
        group_size=coding.group_size,
        scales=scales,
        offsets=offsets,
        zero_points=zero_points,
        centre=coding.centre,
        zero_point=coding.centre if weight.table or isinstance(zero, PerGroup) else zero,
        table=[value + coding.centre for value in weight.table] if weight.table else [0] * 16,
        input_order=None if weight.input_order is None else weight.input_order.int().contiguous(),
        codes_start=codes_start,
        strip_bytes=strip_bytes,
    )
    lines_per_strip = panel_bytes // (_PANEL_STRIPS * LINE_BYTES)
    return panels.view(torch.int32).view(num_panels * _PANEL_STRIPS, lines_per_strip, STRIP_COLUMNS), layout


def _common_group_size(weight: GroupedWeight) -> int:
    """0 if every level has only one group."""
    return math.gcd(*(level.group_size for level in weight.levels() if level.group_size < weight.shape[1]))


def _is_small(table: tuple[int, ...]) -> bool:
    return all(-16 <= value < 16 for value in table)


def _without_unsupported_table(weight: GroupedWeight) -> GroupedWeight:
    if not weight.table or _is_small(weight.table) or _common_group_size(weight) % _BLOCK_INPUTS == 0:
        return weight
    codes = (torch.tensor(weight.table) + 128).to(torch.uint8)[weight.codes.int()]
    return replace(weight, codes=codes, bits=8, table=None, zero_point=128)


def _choose_coding(weight: GroupedWeight) -> _Coding:
    common = _common_group_size(weight)
    if weight.has_float_codes:
        return _Coding(_type_name(weight.codes.dtype), weight.bits, common or weight.shape[1])
    group_size = 16 if common % _BLOCK_INPUTS or weight.bits in (2, 3, 6) else _BLOCK_INPUTS
    suffix = "_by16" if group_size == 16 else ""
    if weight.table and _is_small(weight.table):
        return _Coding(f"small_table{suffix}", 4, group_size, centre=16)
    if weight.table:
        return _Coding("table", 4, group_size, centre=128)
    bits = next(bits for bits in _STORED_BITS[group_size] if bits >= weight.bits)
    return _Coding(f"int{bits}{suffix}", bits, group_size, centre=1 << (bits - 1))


def _type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.").removesuffix("fn")


def _pack_level(values: torch.Tensor) -> tuple[str, torch.Tensor]:
    """Gives each panel's bytes."""
    by_panel = values.unflatten(0, (len(values) // PANEL_COLUMNS, PANEL_COLUMNS)).transpose(1, 2)
    if values.dtype == torch.uint8 and bool((values < 16).all()):
        low, high = by_panel.chunk(2, dim=2)
        return "uint4", (low | high << 4).flatten(1)
    numbers = torch.empty(by_panel.shape, dtype=values.dtype).copy_(by_panel)
    return _type_name(values.dtype), numbers.view(torch.uint8).flatten(1)


def _pack_codes(weight: GroupedWeight, bits: int, panels: torch.Tensor) -> None:
    num_inputs = weight.shape[1]
    panels_per_piece = max(1, _CODES_PER_PIECE // (PANEL_COLUMNS * num_inputs))
    # As integers, since few operations take FP8.
    codes = weight.codes.view(torch.int16 if bits == 16 else torch.uint8)
    for first in range(0, len(panels), panels_per_piece):
        piece = codes[first * PANEL_COLUMNS : (first + panels_per_piece) * PANEL_COLUMNS]
        piece = functional.pad(piece, [0, -num_inputs % _BLOCK_INPUTS]).contiguous()
        target = panels[first : first + panels_per_piece]
        # [output, what a strip has for each of its columns in turn]
        by_output = piece if weight.has_float_codes else _to_bit_planes(piece, bits)
        by_strip = by_output.view(len(target), _PANEL_STRIPS, STRIP_COLUMNS, -1).transpose(2, 3)
        target.view(by_output.dtype).view(by_strip.shape).copy_(by_strip)


def _to_bit_planes(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Gives `bits` words for each block of each output."""
    quads = codes.view(torch.int32).view(len(codes), -1, _BLOCK_INPUTS // 4)
    if bits == 8:
        return quads.flatten(1)
    low_bits = 4 if bits >= 4 else 2
    planes = []
    for width, position in [(low_bits, 0), (bits - low_bits, low_bits)]:
        if width:
            fields = (quads >> position & ((1 << width) - 1) * 0x01010101).unflatten(2, (width, -1)).unbind(3)
            plane = fields[0].clone()
            for index, field in enumerate(fields[1:], 1):
                plane |= field << index * width
            planes.append(plane)
    return torch.cat(planes, dim=2).flatten(1)
