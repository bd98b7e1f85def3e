"""Reads slices of a checkpoint's files, so that no more than one weight is ever held twice."""

import pickle
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from gpu_workers.layers.operations import Linear
from tokenline.errors import StartupError

# A checkpoint may have been saved with or without its outer modules.
_OUTER_MODULES = ("model.", "language_model.", "model.", "transformer.")
_FLOAT_TYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)

Index = tuple[slice | int, ...]


@dataclass(frozen=True)
class WeightName:
    """A weight's name in the checkpoint, less its `.weight` ending. `{}` stands for the layer's index."""

    pattern: str
    # Stored as [inputs, outputs].
    transposed: bool = False
    # In a tensor that holds several weights: where its outputs start, and how far apart they are.
    offset: int = 0
    stride: int = 1
    # Its place in a bare parameter that stacks all experts, whose bias is named with `_bias`.
    expert: int | None = None


class Checkpoint:
    def __init__(self, paths: list[Path], renames: Mapping[str, str] | None = None) -> None:
        """`renames` turns parts of names into those that the family asks for."""
        # Each tensor's file, and its full name there.
        self._locations: dict[str, tuple[Path, str]] = {}
        for path in paths:
            for full_name in _tensor_names(path):
                name = full_name
                for prefix in _OUTER_MODULES:
                    name = name.removeprefix(prefix)
                for old, new in (renames or {}).items():
                    name = name.replace(old, new)
                self._locations[name] = (path, full_name)

    def has(self, tensor_name: str) -> bool:
        return tensor_name in self._locations

    def read_linear(self, name: WeightName, layer: int, outputs: range, num_inputs: int) -> Linear:
        prefix = name.pattern.format(layer)
        start = name.offset + outputs.start * name.stride
        shard = slice(start, start + (len(outputs) - 1) * name.stride + 1, name.stride)
        stack: Index = () if name.expert is None else (name.expert,)
        weight_name, bias_name = (
            (prefix, f"{prefix}_bias") if stack else (f"{prefix}.weight", f"{prefix}.bias")
        )
        if name.transposed:
            weight = self._read(weight_name, (*stack, slice(None), shard), (num_inputs, len(outputs))).T
        else:
            weight = self._read(weight_name, (*stack, shard), (len(outputs), num_inputs))
        if not self.has(bias_name):
            return Linear(weight)
        return Linear(
            weight, self._read(bias_name, (*stack, shard), (len(outputs),)).to(torch.float32, copy=True)
        )

    def read_tensor(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        """All of a small one, in float32."""
        return self._read(name, (slice(None),), shape).to(torch.float32, copy=True)

    def _read(self, name: str, index: Index, shape: tuple[int, ...]) -> torch.Tensor:
        if name not in self._locations:
            raise StartupError(f"The checkpoint has no tensor {name}.")
        path, full_name = self._locations[name]
        with _open_tensor(path, full_name) as (stored, stored_shape):
            try:
                tensor: torch.Tensor = stored[:1].new_empty(shape) if 0 in shape else stored[index]
                is_right_shape = tensor.shape == shape
            except (IndexError, SafetensorError):
                is_right_shape = False
        if not is_right_shape:
            raise StartupError(f"{full_name} has shape {stored_shape}, which config.json contradicts.")
        if tensor.dtype not in _FLOAT_TYPES:
            type_name = str(tensor.dtype).removeprefix("torch.")
            raise StartupError(
                f"{full_name} is stored as {type_name}. Quantized checkpoints are not supported; "
                "use the model's original weights."
            )
        return tensor


def _tensor_names(path: Path) -> list[str]:
    try:
        if path.suffix != ".safetensors":
            return list(_load_pickled(path))
        with safe_open(path, "pt") as file:
            names: list[str] = file.keys()
            return names
    except pickle.UnpicklingError as error:
        raise StartupError(f"{path} holds more than tensors, or is damaged, so it is not loaded.") from error
    except (OSError, RuntimeError, EOFError, SafetensorError) as error:
        raise StartupError(f"Cannot read the weights in {path}: {error}") from error


@contextmanager
def _open_tensor(path: Path, name: str) -> Iterator[tuple[Any, list[int]]]:
    """Something to slice, and its shape. Opened for each read: pages that stay mapped count as resident."""
    if path.suffix != ".safetensors":
        tensor = _load_pickled(path)[name]
        yield tensor, list(tensor.shape)
        return
    with safe_open(path, "pt") as file:
        stored = file.get_slice(name)
        yield stored, stored.get_shape()


def _load_pickled(path: Path) -> dict[str, torch.Tensor]:
    """Runs no code from the file. Only PyTorch's zip format can be mapped; its older one is read whole."""
    tensors: dict[str, torch.Tensor] = torch.load(
        path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path)
    )
    return tensors
