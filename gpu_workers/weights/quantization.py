"""Int8 weights. Each output has its own scale, so a rank's shard rounds as the whole would."""

import torch


def to_int8(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """`weight` is [outputs, inputs]. Gives the integers and each output's scale."""
    integers, scales = torch.empty(weight.shape, dtype=torch.int8), torch.empty(len(weight))
    # In pieces, since a whole vocabulary in float32 would set the process's peak memory.
    for start in range(0, len(weight), 512):
        piece = slice(start, start + 512)
        rows = weight[piece].to(torch.float32, copy=True)
        scales[piece] = rows.abs().amax(1) / 127
        integers[piece] = rows.div_(scales[piece, None]).nan_to_num_(0, 0, 0).round_()
    return integers, scales


def round_trip(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The weight's values after conversion to `dtype` and back."""
    if dtype != torch.int8:
        return weight.to(dtype).to(weight.dtype)
    integers, scales = to_int8(weight)
    return integers * scales[:, None]
