"""A matrix of [outputs, inputs] as a checkpoint holds it, and what loaders do with any of its forms."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from gpu_workers.layers.grouped_weight import GroupedWeight, Outputs, combine_outputs

UniformWeight = torch.Tensor | GroupedWeight


@dataclass(frozen=True, eq=False)
class MixedWeight:
    """Runs of outputs in different forms, as when a file has 4-bit queries and 6-bit values."""

    parts: tuple[UniformWeight, ...]

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self), self.parts[0].shape[1]])

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def __getitem__(self, outputs: Outputs) -> "Weight":
        indices = torch.arange(len(self))[outputs]
        starts = torch.tensor([0, *map(len, self.parts)]).cumsum(0)
        owners, counts = (torch.bucketize(indices, starts, right=True) - 1).unique_consecutive(
            return_counts=True
        )
        runs = zip(owners.tolist(), indices.split(counts.tolist()), strict=True)
        return concatenate(
            [self.parts[owner][run - starts[owner]] for owner, run in runs] or [self.parts[0][:0]]
        )


Weight = UniformWeight | MixedWeight


def uniform_parts(weight: Weight) -> tuple[UniformWeight, ...]:
    return weight.parts if isinstance(weight, MixedWeight) else (weight,)


def have_one_form(left: Weight, right: Weight) -> bool:
    if isinstance(left, GroupedWeight) and isinstance(right, GroupedWeight):
        return left.has_form_of(right)
    return isinstance(left, torch.Tensor) and isinstance(right, torch.Tensor)


def concatenate(weights: Sequence[Weight]) -> Weight:
    """One weight with the outputs of all."""
    parts = [part for weight in weights for part in uniform_parts(weight)]
    runs: list[list[UniformWeight]] = []
    for part in [part for part in parts if len(part)] or parts[:1]:
        if runs and have_one_form(runs[-1][0], part):
            runs[-1].append(part)
        else:
            runs.append([part])
    joined = tuple(map(_join, runs))
    return joined[0] if len(joined) == 1 else MixedWeight(joined)


def dense(weight: Weight) -> torch.Tensor:
    if isinstance(weight, MixedWeight):
        return torch.cat([dense(part).float() for part in weight.parts])
    return weight.dequantize() if isinstance(weight, GroupedWeight) else weight


def are_equal(left: Weight, right: Weight) -> bool:
    # In pieces, since a whole vocabulary in float32 would set the process's peak memory.
    pieces = (slice(start, start + 4096) for start in range(0, len(left), 4096))
    return all(torch.equal(dense(left[piece]), dense(right[piece])) for piece in pieces)


def _join(parts: list[UniformWeight]) -> UniformWeight:
    grouped = [part for part in parts if isinstance(part, GroupedWeight)]
    return combine_outputs(grouped, torch.cat) if grouped else torch.cat(list(map(dense, parts)))
