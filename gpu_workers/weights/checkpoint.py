"""Reads slices of a checkpoint's files, so that no more than one weight is ever held twice."""

import pickle
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open

from gpu_workers.layers.operations import Linear
from gpu_workers.weights.reader import WeightName
from tokenline.errors import StartupError
from tokenline.runtime.model_files import ModelFiles

# A checkpoint may have been saved with or without its outer modules.
_OUTER_MODULES = ("model.", "language_model.", "model.", "transformer.")
_FLOAT_TYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_SAFETENSORS_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")
# Pages that stay mapped count as resident, so pickles are mapped anew after this much has been read.
_MAX_MAPPED_BYTES = 256 << 20

Index = tuple[slice | int, ...]


class Checkpoint:
    def __init__(self, paths: list[Path], renames: Mapping[str, str] | None = None) -> None:
        """`renames` turns parts of names into those that the family asks for."""
        # Each tensor's file, and its full name there.
        self._locations: dict[str, tuple[Path, str]] = {}
        self._pickles = _Pickles()
        for path in paths:
            for full_name in self._tensor_names(path):
                name = full_name
                for prefix in _OUTER_MODULES:
                    name = name.removeprefix(prefix)
                for old, new in (renames or {}).items():
                    name = name.replace(old, new)
                self._locations[name] = (path, full_name)

    @classmethod
    def of(cls, files: ModelFiles, renames: Mapping[str, str]) -> Self:
        return cls(files.weights(), renames)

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
        with self._open_tensor(path, full_name) as (stored, stored_shape):
            try:
                tensor: torch.Tensor = stored[:1].new_empty(shape) if 0 in shape else stored[index]
                is_right_shape = tensor.shape == shape
            except (IndexError, SafetensorError):
                is_right_shape = False
        if not is_right_shape:
            raise StartupError(f"{full_name} has shape {stored_shape}, which config.json contradicts.")
        if tensor.dtype not in _FLOAT_TYPES:
            raise _quantized(full_name, tensor.dtype)
        self._pickles.count_read(tensor.nbytes)
        return tensor

    def _tensor_names(self, path: Path) -> list[str]:
        if _is_pickle(path):
            return list(self._pickles.tensors(path))
        with _open_safetensors(path) as file:
            return list(file.keys())

    @contextmanager
    def _open_tensor(self, path: Path, name: str) -> Iterator[tuple[Any, list[int]]]:
        """Something to slice, and its shape. Safetensors are opened for each read, to free their pages."""
        if _is_pickle(path):
            tensor = self._pickles.tensors(path)[name]
            yield tensor, list(tensor.shape)
            return
        with _open_safetensors(path) as file:
            stored = file.get_slice(name)
            yield stored, stored.get_shape()


def check_weights(paths: list[Path]) -> None:
    """For a loader that would cast quantized weights to floats, and drop their scales."""
    for path in paths:
        for name, tensor in _tensors_of_other_types(path):
            # Masks and positions may be stored as integers.
            if tensor.is_floating_point() or name.endswith("weight"):
                raise _quantized(name, tensor.dtype)


class _Pickles:
    """Keeps files loaded between reads, since a load goes through all of a file's tensors."""

    def __init__(self) -> None:
        self._mapped: dict[Path, dict[str, torch.Tensor]] = {}
        self._in_memory: dict[Path, dict[str, torch.Tensor]] = {}
        self._bytes_read = 0

    def tensors(self, path: Path) -> dict[str, torch.Tensor]:
        for loaded in (self._mapped, self._in_memory):
            if path in loaded:
                return loaded[path]
        # Only PyTorch's zip format can be mapped; its older one is read whole.
        can_map = zipfile.is_zipfile(path)
        loaded = self._mapped if can_map else self._in_memory
        loaded[path] = _load_pickle(path, can_map)
        return loaded[path]

    def count_read(self, num_bytes: int) -> None:
        self._bytes_read += num_bytes
        if self._bytes_read > _MAX_MAPPED_BYTES:
            self._mapped.clear()
            self._bytes_read = 0


def _is_pickle(path: Path) -> bool:
    return path.suffix != ".safetensors"


def _load_pickle(path: Path, mmap: bool) -> dict[str, torch.Tensor]:
    """Runs no code from the file."""
    try:
        content = torch.load(path, "cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError as error:
        raise StartupError(f"{path} holds more than tensors, or is damaged, so it is not loaded.") from error
    except Exception as error:
        # The error depends on where the damage is.
        problem = str(error).strip().partition("\n")[0].partition(". ")[0] or "it ends too soon"
        raise StartupError(f"Cannot read the weights in {path}, which may be damaged: {problem}") from error
    items = content.items() if isinstance(content, dict) else ()
    tensors = {str(name): value.detach() for name, value in items if isinstance(value, torch.Tensor)}
    if not tensors:
        raise StartupError(f"{path} does not hold a model's `state_dict`.")
    return tensors


def _open_safetensors(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (OSError, RuntimeError, SafetensorError) as error:
        raise StartupError(f"Cannot read the weights in {path}: {error}") from error


def _tensors_of_other_types(path: Path) -> Iterator[tuple[str, torch.Tensor]]:
    if _is_pickle(path):
        tensors = _Pickles().tensors(path)
        yield from ((name, tensor) for name, tensor in tensors.items() if tensor.dtype not in _FLOAT_TYPES)
        return
    with _open_safetensors(path) as file:
        for name in file.keys():  # noqa: SIM118
            if file.get_slice(name).get_dtype() not in _SAFETENSORS_FLOAT_TYPES:
                yield name, file.get_tensor(name)


def _quantized(name: str, dtype: torch.dtype) -> StartupError:
    return StartupError(
        f"{name} is stored as {str(dtype).removeprefix('torch.')}. Quantized checkpoints are not supported; "
        "use the model's original weights."
    )
