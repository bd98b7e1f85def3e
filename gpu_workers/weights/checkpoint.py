"""Reads slices of a checkpoint's files, so that no more than one weight is ever held twice."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Self

import torch

from gpu_workers.layers.grouped_weight import GroupedWeight
from gpu_workers.layers.operations import Linear
from gpu_workers.layers.weight import UniformWeight
from gpu_workers.weights.quantized import extra_tensors
from gpu_workers.weights.quantized.registry import Quantization, find_quantization
from gpu_workers.weights.reader import WeightName
from gpu_workers.weights.stored_weight import FLOAT_TYPES, PACKED_PARTS, StoredWeight, type_name, wrong_shape
from gpu_workers.weights.tensor_files import TensorFiles
from tokenline.errors import StartupError
from tokenline.runtime.model_files import ModelFiles


class Checkpoint:
    def __init__(
        self,
        paths: list[Path],
        renames: Mapping[str, str] | None = None,
        quantization: Quantization | None = None,
    ) -> None:
        """`renames` turns parts of names into those that the family asks for."""
        self._files = TensorFiles(paths, renames or {})
        self._quantization = quantization
        extra_tensors.check_checkpoint(self._files)

    @classmethod
    def of(cls, files: ModelFiles, renames: Mapping[str, str]) -> Self:
        quantization = find_quantization(files)
        return cls(files.weights(), renames, quantization)

    def has(self, tensor_name: str) -> bool:
        """A weight counts under its usual name, however it is packed."""
        if tensor_name.endswith(".weight"):
            packed = [tensor_name.removesuffix("weight") + part for part in PACKED_PARTS]
        else:
            packed = [f"{tensor_name}_{part.removeprefix('weight_')}" for part in PACKED_PARTS]
        return any(name in self._files for name in (tensor_name, *packed))

    def read_linear(self, name: WeightName, layer: int, outputs: range, num_inputs: int) -> Linear:
        if self._quantization and self._quantization.has_only_linears and name.expert is None:
            name = replace(name, transposed=False)
        stored = StoredWeight(self._files, name, layer, outputs, num_inputs)
        weight = self._read_weight(stored)
        if not stored.has("bias"):
            return Linear(weight)
        bias, _ = stored.rows("bias", FLOAT_TYPES)
        return Linear(weight, bias.to(torch.float32, copy=True))

    def read_tensor(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        """All of a small one, in float32."""
        tensor = self._files.tensor(name)
        if tensor.shape != shape:
            raise wrong_shape(self._files.full_name(name), tensor)
        if tensor.dtype not in FLOAT_TYPES:
            raise StartupError(
                f"{self._files.full_name(name)} is stored as {type_name(tensor.dtype)}. "
                "Only the weights of linear layers and embeddings may be quantized."
            )
        self._files.count_read(tensor.nbytes)
        return tensor.to(torch.float32, copy=True)

    def _read_weight(self, stored: StoredWeight) -> UniformWeight:
        if self._quantization is None:
            if stored.is_quantized():
                part = next(filter(stored.has, (*PACKED_PARTS, "weight")))
                raise stored.invalid(part, _unexplained(stored.dtype(part)))
            return _read_floats(stored)
        weight: UniformWeight
        if stored.is_quantized():
            weight = self._quantization.read(stored)
        else:
            weight = _read_floats(stored)
            if weight.dtype == torch.float16:
                # As a dense weight it would be rounded to bf16, and a head would be held twice.
                weight = GroupedWeight(weight.contiguous(), bits=16)
        extra_tensors.check_weight(stored, self._quantization.method)
        return weight


def check_weights(paths: list[Path]) -> None:
    """For a loader that would cast quantized weights to floats, and drop their scales."""
    files = TensorFiles(paths, {})
    for name in files.names():
        dtype = files.tensor(name).dtype
        # Masks and positions may be stored as integers.
        if dtype not in FLOAT_TYPES and (dtype.is_floating_point or name.endswith(("weight", *PACKED_PARTS))):
            raise StartupError(f"{files.full_name(name)} {_unexplained(dtype)}.")


def _read_floats(stored: StoredWeight) -> torch.Tensor:
    weight, _ = stored.rows("weight", FLOAT_TYPES, stored.num_inputs, transposed=stored.is_transposed)
    return weight


def _unexplained(dtype: torch.dtype) -> str:
    return (
        f"is stored as {type_name(dtype)}, but neither `quantization_config` in config.json nor a file "
        "beside it says how the model was quantized"
    )
