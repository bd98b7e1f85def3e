"""Reads a GGUF file's weights under Transformers' names, and undoes what llama.cpp's converter did."""

import math
from dataclasses import replace

import numpy as np
import torch
from gguf.constants import GGMLQuantizationType

from gpu_workers.layers.grouped_weight import GroupedWeight
from gpu_workers.layers.operations import Linear
from gpu_workers.layers.weight import UniformWeight, dense
from gpu_workers.weights.gguf.blocks import can_decode, type_names
from gpu_workers.weights.gguf.layout import Layout, StoredMatrix
from gpu_workers.weights.gguf.rows import Indices, read_rows
from gpu_workers.weights.reader import WeightName
from tokenline.errors import StartupError
from tokenline.runtime.gguf.header import GgufHeader

# For quantized activations and caches, which other engines have.
_CALIBRATION_ENDINGS = (".input_scale", ".k_scale", ".v_scale")


class GgufReader:
    def __init__(self, header: GgufHeader, layout: Layout) -> None:
        """Checks the name, type and shape of every tensor, so that a file is refused before it is loaded."""
        self._header = header
        self._layout = layout
        self._small_tensors = {stored.name: stored.shape for stored in layout.tensors.values()}
        self._check_tensors()

    def has(self, tensor_name: str) -> bool:
        stem, _, ending = tensor_name.rpartition(".")
        if matrix := self._layout.matrices.get((stem, 0)):
            return f"{matrix.stem}.{ending}" in self._header.tensors
        return tensor_name in self._layout.tensors

    def read_linear(self, name: WeightName, layer: int, outputs: range, num_inputs: int) -> Linear:
        matrix = self._layout.matrices[name.pattern.format(layer), name.offset]
        assert num_inputs == matrix.shape[-1] and name.stride == 1 and name.expert is None
        rows = np.arange(outputs.start, outputs.stop, outputs.step)
        rows = matrix.first_row + (rows if matrix.output_rows is None else matrix.output_rows[rows])
        weight = read_rows(replace(self._header.tensors[f"{matrix.stem}.weight"], shape=matrix.shape), rows)
        if isinstance(weight, GroupedWeight) and (scale_name := self._scale_name(matrix)):
            weight.scales[0].values.mul_(self._read_floats(scale_name)[matrix.first_row // matrix.shape[-2]])
        if matrix.input_columns is not None:
            weight = _with_inputs_in_order(weight, matrix.input_columns)
        bias_name = f"{matrix.stem}.bias"
        bias = (
            self._read_floats(bias_name)[torch.from_numpy(rows)]
            if bias_name in self._header.tensors
            else None
        )
        return Linear(dense(weight) if matrix.is_dense else weight, bias)

    def read_tensor(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        stored = self._layout.tensors[name]
        values = self._read_floats(stored.name).view(shape)
        if stored.rows is not None:
            values = values[torch.from_numpy(stored.rows)]
        if stored.change == "plus_one":
            # Exact for any sum of 1 and a float, so the loader's own sum gives the file's value again.
            return values - 1
        return -values if stored.change == "negated" else values

    def _read_floats(self, name: str) -> torch.Tensor:
        tensor = self._header.tensors[name]
        as_one_row = replace(tensor, shape=(1, math.prod(tensor.shape)))
        return dense(read_rows(as_one_row, np.arange(1))).float()[0]

    def _scale_name(self, matrix: StoredMatrix) -> str | None:
        """NVFP4 has a scale for each matrix. Gemma 4's router has that of its down projections."""
        name, tensors = f"{matrix.stem}.scale", self._header.tensors
        is_nvfp4 = tensors[f"{matrix.stem}.weight"].type == GGMLQuantizationType.NVFP4
        return name if is_nvfp4 and name in tensors and name not in self._small_tensors else None

    def _check_tensors(self) -> None:
        tensors = self._header.tensors
        matrices = {matrix.stem: matrix for matrix in self._layout.matrices.values()}
        shapes = self._small_tensors | {f"{stem}.weight": one.shape for stem, one in matrices.items()}
        for name in shapes:
            if name not in tensors:
                raise StartupError(f"The GGUF file {self._header.paths[0]} has no tensor {name}.")
        for stem, matrix in matrices.items():
            shapes[f"{stem}.bias"] = matrix.shape[:-1]
            if scale_name := self._scale_name(matrix):
                shapes[scale_name] = matrix.shape[:-2]
        for name, tensor in tensors.items():
            described = f"The tensor {name} in {tensor.path}"
            if name not in shapes:
                if name in self._layout.unused or name.endswith(_CALIBRATION_ENDINGS):
                    continue
                raise StartupError(f"{described} is not one that Tokenline knows for this architecture.")
            if not can_decode(tensor.type):
                raise StartupError(
                    f"{described} has the type {tensor.type.name}, which is not supported. "
                    f"These are: {', '.join(type_names())}."
                )
            if _squeezed(tensor.shape) != _squeezed(shapes[name]):
                raise StartupError(
                    f"{described} has shape {list(tensor.shape)}, but the metadata implies "
                    f"{list(shapes[name])}."
                )


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    """The converter drops some dimensions of size 1, and llama-quantize drops others."""
    return [size for size in shape if size != 1]


def _with_inputs_in_order(weight: UniformWeight, input_columns: Indices) -> UniformWeight:
    columns = torch.from_numpy(input_columns)
    if not isinstance(weight, GroupedWeight):
        return weight[:, columns]
    if not weight.scales:
        return replace(weight, codes=weight.codes[:, columns])
    # Columns that share a scale must stay together.
    return replace(weight, input_order=columns.argsort())
