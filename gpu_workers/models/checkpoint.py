"""Reads slices of safetensors files, so that no more than one weight is ever held twice."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from gpu_workers.backends.interface import Affine
from gpu_workers.models.architecture import Stored
from tokenline.errors import StartupError


class Checkpoint:
    def __init__(self, paths: list[Path]) -> None:
        self._places: dict[str, tuple[Path, str]] = {}
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    names = file.keys()
            except (OSError, SafetensorError) as error:
                raise StartupError(f"Cannot read the weights in {path}: {error}") from error
            # A checkpoint may have been saved with or without the outer module.
            for name in names:
                self._places[name.removeprefix("model.").removeprefix("transformer.")] = (path, name)

    def has(self, stored: Stored) -> bool:
        return f"{stored.name}.weight" in self._places

    def affine(self, stored: Stored, layer: int, outputs: range, inputs: int) -> Affine:
        name = stored.name.format(layer)
        own = slice(stored.offset + outputs.start, stored.offset + outputs.stop)
        if stored.transposed:
            weight = self._read(f"{name}.weight", (slice(None), own), (inputs, len(outputs))).T
        else:
            weight = self._read(f"{name}.weight", (own,), (len(outputs), inputs))
        return Affine(weight, self.vector(f"{name}.bias", own) if f"{name}.bias" in self._places else None)

    def norm_weights(
        self, stored: Stored, layer: int, width: int
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        name, whole = stored.name.format(layer), slice(0, width)
        shift = self.vector(f"{name}.bias", whole) if f"{name}.bias" in self._places else None
        return self.vector(f"{name}.weight", whole), shift

    def vector(self, name: str, own: slice) -> torch.Tensor:
        return self._read(name, (own,), (own.stop - own.start,)).to(torch.float32, copy=True)

    def _read(self, name: str, index: tuple[slice, ...], shape: tuple[int, ...]) -> torch.Tensor:
        if name not in self._places:
            raise StartupError(f"The checkpoint has no tensor {name}.")
        path, full_name = self._places[name]
        # Opened for each read: pages of a file that stays mapped count as resident memory.
        with safe_open(path, "pt") as file:
            stored = file.get_slice(full_name)
            tensor: torch.Tensor = stored[index] if 0 not in shape else stored[:1].new_empty(shape)
            if tensor.shape != shape:
                raise StartupError(
                    f"{full_name} has shape {stored.get_shape()}, which config.json contradicts."
                )
        return tensor
