"""Reads slices of safetensors files, so that no more than one weight is ever held twice."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from gpu_workers.layers.operations import Linear
from tokenline.errors import StartupError


@dataclass(frozen=True)
class WeightName:
    """A weight's name in the checkpoint, less its `.weight` ending. `{}` stands for the layer's index."""

    pattern: str
    # Stored as [inputs, outputs].
    transposed: bool = False
    # Where its outputs start, in a tensor that holds several weights.
    offset: int = 0


class Checkpoint:
    def __init__(self, paths: list[Path]) -> None:
        # Each tensor's file, and its full name there.
        self._locations: dict[str, tuple[Path, str]] = {}
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    names = file.keys()
            except (OSError, SafetensorError) as error:
                raise StartupError(f"Cannot read the weights in {path}: {error}") from error
            # A checkpoint may have been saved with or without the outer module.
            for name in names:
                self._locations[name.removeprefix("model.").removeprefix("transformer.")] = (path, name)

    def has(self, name: WeightName) -> bool:
        return f"{name.pattern}.weight" in self._locations

    def read_linear(self, name: WeightName, layer: int, outputs: range, num_inputs: int) -> Linear:
        prefix = name.pattern.format(layer)
        shard = slice(name.offset + outputs.start, name.offset + outputs.stop)
        if name.transposed:
            weight = self._read(f"{prefix}.weight", (slice(None), shard), (num_inputs, len(outputs))).T
        else:
            weight = self._read(f"{prefix}.weight", (shard,), (len(outputs), num_inputs))
        return Linear(weight, self._read_bias(prefix, shard))

    def read_norm(self, name: WeightName, layer: int, width: int) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Its weight and its bias."""
        prefix, whole = name.pattern.format(layer), slice(0, width)
        return self._read_vector(f"{prefix}.weight", whole), self._read_bias(prefix, whole)

    def _read_bias(self, prefix: str, shard: slice) -> torch.Tensor | None:
        name = f"{prefix}.bias"
        return self._read_vector(name, shard) if name in self._locations else None

    def _read_vector(self, name: str, shard: slice) -> torch.Tensor:
        return self._read(name, (shard,), (shard.stop - shard.start,)).to(torch.float32, copy=True)

    def _read(self, name: str, index: tuple[slice, ...], shape: tuple[int, ...]) -> torch.Tensor:
        if name not in self._locations:
            raise StartupError(f"The checkpoint has no tensor {name}.")
        path, full_name = self._locations[name]
        # Opened for each read: pages of a file that stays mapped count as resident memory.
        with safe_open(path, "pt") as file:
            stored = file.get_slice(full_name)
            is_empty_shard = 0 in shape
            tensor: torch.Tensor = stored[:1].new_empty(shape) if is_empty_shard else stored[index]
            if tensor.shape != shape:
                raise StartupError(
                    f"{full_name} has shape {stored.get_shape()}, which config.json contradicts."
                )
        return tensor
