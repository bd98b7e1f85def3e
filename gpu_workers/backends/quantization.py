"""Int8 weights. Each output has its own scale, so a rank's share rounds as the whole would."""

import torch


def to_int8(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """`weight` is [outputs, inputs]. Gives the integers and each output's scale."""
    integers, scales = torch.empty(weight.shape, dtype=torch.int8), torch.empty(len(weight))
    # In pieces, since a whole vocabulary in float32 would set the process's peak memory.
    for start in range(0, len(weight), 512):
        own = slice(start, start + 512)
        rows = weight[own].to(torch.float32, copy=True)
        scales[own] = rows.abs().amax(1) / 127
        integers[own] = rows.div_(scales[own, None]).nan_to_num_(0, 0, 0).round_()
    return integers, scales


def as_held(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """What is left of a weight once it is held in `dtype`."""
    if dtype != torch.int8:
        return weight.to(dtype).to(weight.dtype)
    integers, scales = to_int8(weight)
    return integers * scales[:, None]
