"""The shapes that the matmul kernels work in. native/packed_weight.h has the same."""

import torch

STRIP_COLUMNS = 16
PANEL_COLUMNS = 64
LINE_BYTES = 64


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def pad_rows(tensor: torch.Tensor, step: int) -> torch.Tensor:
    """Adds rows of zeros, up to a multiple of `step`."""
    missing = -len(tensor) % step
    if not missing:
        return tensor
    return torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])])


def interleave_panels(parts: list[torch.Tensor]) -> torch.Tensor:
    """Gives each part an equal run of columns in every panel, so that a gate lies beside what it gates."""
    run = PANEL_COLUMNS // len(parts)
    if len(parts) == 1:
        return pad_rows(parts[0], run)
    num_panels = round_up(len(parts[0]), run) // run
    by_panel = [pad_rows(part, run).unflatten(0, (num_panels, run)) for part in parts]
    return torch.stack(by_panel, dim=1).flatten(0, 2)
