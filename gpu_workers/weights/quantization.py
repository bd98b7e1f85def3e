"""Rounds weights as they load. Each output is rounded alone, so a rank's shard rounds as the whole would.

Nothing here sums floats, so every processor rounds alike.
"""

import torch
from torch.nn import functional

from gpu_workers.layers.grouped_weight import GroupedWeight, PerGroup
from gpu_workers.layers.weight import Weight, dense

# Only a name: no tensor has this type.
INT4: torch.dtype = torch.int4  # type: ignore[attr-defined]
_INT4_GROUP_SIZE = 32
# A whole vocabulary in float32 would set the process's peak memory.
_OUTPUTS_PER_PIECE = 512


def bytes_per_weight(dtype: torch.dtype) -> float:
    # A group has a bf16 scale and a 4-bit zero point.
    return (4 + 20 / _INT4_GROUP_SIZE) / 8 if dtype == INT4 else dtype.itemsize


def vocabulary_dtype(dtype: torch.dtype) -> torch.dtype:
    """Embeddings and heads keep at least 8 bits."""
    return torch.int8 if dtype == INT4 else dtype


def to_int8(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """`weight` is [outputs, inputs]. Gives the integers and each output's scale."""
    integers, scales = torch.empty(weight.shape, dtype=torch.int8), torch.empty(len(weight))
    for start in range(0, len(weight), _OUTPUTS_PER_PIECE):
        piece = slice(start, start + _OUTPUTS_PER_PIECE)
        rows = weight[piece].to(torch.float32, copy=True)
        scales[piece] = rows.abs().amax(1) / 127
        integers[piece] = rows.div_(scales[piece, None]).nan_to_num_(0, 0, 0).round_()
    return integers, scales


def to_int4(weight: Weight) -> GroupedWeight:
    """Each group's 16 values are spread evenly from its least weight to its greatest, and one is zero."""
    num_outputs, num_inputs = weight.shape
    num_groups = -(-num_inputs // _INT4_GROUP_SIZE)
    codes = torch.empty(weight.shape, dtype=torch.uint8)
    scales = torch.empty(num_outputs, num_groups, dtype=torch.bfloat16)
    zero_points = torch.empty(num_outputs, num_groups, dtype=torch.uint8)
    for start in range(0, num_outputs, _OUTPUTS_PER_PIECE):
        piece = slice(start, start + _OUTPUTS_PER_PIECE)
        rows = functional.pad(dense(weight[piece]).float(), [0, -num_inputs % _INT4_GROUP_SIZE])
        groups = rows.unflatten(1, (num_groups, _INT4_GROUP_SIZE))
        least, greatest = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
        scales[piece] = (greatest - least) / 15
        steps = scales[piece].float()
        zero_points[piece] = (-least / steps).nan_to_num_(0, 0, 0).round_().clamp_(0, 15)
        rounded = (groups / steps[..., None]).nan_to_num_(0, 0, 0).round_().add_(zero_points[piece, :, None])
        codes[piece] = rounded.clamp_(0, 15).flatten(1)[:, :num_inputs]
    return GroupedWeight(
        codes,
        bits=4,
        scales=(PerGroup(scales, _INT4_GROUP_SIZE),),
        zero_point=PerGroup(zero_points, _INT4_GROUP_SIZE),
    )


def round_trip(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The weight's values after conversion to `dtype` and back."""
    if dtype == INT4:
        return to_int4(weight).dequantize()
    if dtype != torch.int8:
        return weight.to(dtype).to(weight.dtype)
    integers, scales = to_int8(weight)
    return integers * scales[:, None]
