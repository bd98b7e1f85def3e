"""Reads scales, which formats store by tensor, by output, by group or by block, into one layout."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import torch

from gpu_workers.layers.grouped_weight import GroupedWeight, PerGroup
from gpu_workers.weights.stored_weight import StoredWeight

SCALE_TYPES = (torch.float32, torch.float16, torch.bfloat16)
# E8M0, the scale of the MX formats, is a power of two.
EXPONENT_TYPES = (torch.uint8, torch.float8_e8m0fnu)


@dataclass(frozen=True)
class Block:
    """The outputs and inputs that share a scale. None stands for all."""

    outputs: int | None
    inputs: int | None


PER_TENSOR, PER_OUTPUT = Block(None, None), Block(1, None)


def group_layout(stored: StoredWeight, group_size: int | None) -> tuple[int, int]:
    """The size of a group of inputs, and how many there are."""
    size = min(group_size or stored.num_inputs, stored.num_inputs)
    return size, -(-stored.num_inputs // size)


def read_grid(
    stored: StoredWeight, part: str, dtypes: Collection[torch.dtype], block: Block, total_outputs: int
) -> PerGroup:
    """A value for each block, laid out as the weight is."""
    grid = stored.tensor(part, dtypes)
    group_size, num_groups = group_layout(stored, block.inputs)
    block_outputs = block.outputs or total_outputs
    if stored.is_stacked and block_outputs >= total_outputs and grid.numel() == 2 * num_groups:
        # An expert's gate and up projections were quantized apart, then joined.
        block_outputs = -(-total_outputs // 2)
    shape = -(-total_outputs // block_outputs), num_groups
    stored_shape = shape[::-1] if stored.is_transposed else shape
    # Writers differ in the dimensions of size 1 that they keep.
    if list(grid.squeeze().shape) != [size for size in stored_shape if size != 1]:
        raise stored.wrong_shape(part)
    grid = grid.reshape(stored_shape).T if stored.is_transposed else grid.reshape(shape)
    outputs = torch.arange(stored.outputs.start, stored.outputs.stop, stored.outputs.step)
    if grid.dtype in EXPONENT_TYPES:
        grid = grid.view(torch.uint8)
    return PerGroup(grid.index_select(0, outputs // block_outputs), group_size)


def read_scales(stored: StoredWeight, part: str, block: Block, total_outputs: int) -> PerGroup:
    scales = read_grid(stored, part, (*SCALE_TYPES, *EXPONENT_TYPES), block, total_outputs)
    return powers_of_two(scales) if scales.values.dtype == torch.uint8 else scales


def powers_of_two(exponents: PerGroup, factor: float = 1.0) -> PerGroup:
    """E8M0 values times `factor`. bfloat16 holds them all, and their halves."""
    values = torch.tensor([*(factor * 2.0 ** (code - 127) for code in range(255)), torch.nan]).bfloat16()
    codes = exponents.values.flatten().int()
    return replace(exponents, values=values.index_select(0, codes).view(exponents.values.shape))


def sort_by_group(weight: GroupedWeight, stored: StoredWeight, part: str, is_expected: bool) -> GroupedWeight:
    """For act-order, where `part` gives each input's group. `is_expected` if the config says act-order."""
    groups = stored.shaped(part, (torch.int32, torch.int64), stored.num_inputs).long()
    group_size = weight.scales[0].group_size
    in_order = torch.arange(stored.num_inputs) // group_size
    # compressed-tensors leaves -1 where it did not reorder.
    if torch.equal(groups, in_order) or (groups == -1).all():
        # An expert that calibration never reached stays in order, but must be packed as the others are.
        keeps_order = is_expected and group_size < stored.num_inputs
        return replace(weight, input_order=torch.arange(stored.num_inputs)) if keeps_order else weight
    sorted_groups, order = groups.sort(stable=True)
    if not torch.equal(sorted_groups, in_order):
        raise stored.invalid(part, f"does not put {group_size} inputs in each group, as the config says")
    # `gather` moves bytes five times as fast as indexing does.
    codes = weight.codes.view(torch.uint8).gather(1, order.expand(weight.shape))
    return replace(weight, codes=codes.view(weight.codes.dtype), input_order=order)
