"""The tensors that hold one weight. Their errors name the tensor as the file does."""

from collections.abc import Collection

import torch

from gpu_workers.weights.reader import WeightName
from gpu_workers.weights.tensor_files import TensorFiles
from tokenline.errors import StartupError

FLOAT_TYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
# Where one format or another keeps a weight's codes.
PACKED_PARTS = ("qweight", "weight_packed", "blocks")
_EMBEDDINGS = ("embed_tokens", "embed_tokens_per_layer", "wte", "wpe")


class StoredWeight:
    """A part is one of its tensors, as a linear module would call it: `weight`, `bias`, `weight_scale`."""

    def __init__(
        self, files: TensorFiles, name: WeightName, layer: int, outputs: range, num_inputs: int
    ) -> None:
        self._files = files
        self._expert = name.expert
        self._names_read: set[str] = set()
        self.module = name.pattern.format(layer)
        # Each format packs in one way, however the floats were laid out.
        self.is_transposed = name.transposed and not any(map(self.has, PACKED_PARTS))
        start = name.offset + outputs.start * name.stride
        # Those that were asked for, among all that the tensors hold.
        self.outputs = range(start, start + len(outputs) * name.stride, name.stride)
        self.num_inputs = num_inputs

    @property
    def is_stacked(self) -> bool:
        return self._expert is not None

    @property
    def is_embedding(self) -> bool:
        return self.module in _EMBEDDINGS

    @property
    def full_name(self) -> str:
        """The module's, as in the file."""
        full_name = self._full_name(next(filter(self.has, (*PACKED_PARTS, "weight"))))
        module, _, attribute = full_name.rpartition(".")
        parameter = self.module.rpartition(".")[2]
        return f"{module}.{parameter}" if attribute.startswith(parameter) else module

    def has(self, part: str) -> bool:
        return self._name(part) in self._files

    def is_quantized(self) -> bool:
        return any(map(self.has, PACKED_PARTS)) or self.dtype("weight") not in FLOAT_TYPES

    def dtype(self, part: str) -> torch.dtype:
        return self._files.tensor(self._name(part)).dtype

    def tensor(self, part: str, dtypes: Collection[torch.dtype]) -> torch.Tensor:
        """With all outputs."""
        tensor = self._map(part, dtypes)
        self._files.count_read(tensor.nbytes)
        return tensor

    def shaped(self, part: str, dtypes: Collection[torch.dtype], *shape: int) -> torch.Tensor:
        tensor = self.tensor(part, dtypes)
        if tensor.shape != shape:
            raise self.wrong_shape(part)
        return tensor

    def rows(
        self, part: str, dtypes: Collection[torch.dtype], *row_shape: int, transposed: bool = False
    ) -> tuple[torch.Tensor, int]:
        """A row for each output that was asked for, and how many outputs the tensor has."""
        tensor = self._map(part, dtypes)
        if transposed and tensor.dim() == 2:
            tensor = tensor.T
        if tensor.dim() == 0 or tensor.shape[1:] != row_shape:
            raise self.wrong_shape(part)
        rows = self.select(part, tensor)
        self._files.count_read(tensor.nbytes if transposed else rows.nbytes)
        return rows, len(tensor)

    def select(self, part: str, all_outputs: torch.Tensor) -> torch.Tensor:
        rows = all_outputs[self.outputs.start : self.outputs.stop : self.outputs.step]
        if len(rows) != len(self.outputs):
            raise self.wrong_shape(part)
        return rows

    def unread_names(self) -> list[str]:
        if not self.is_stacked:
            names = self._files.names_in(self.module)
        else:
            beside = self._files.names_in(self.module.rpartition(".")[0])
            names = [name for name in beside if name.startswith(self.module)]
        return [self._files.full_name(name) for name in names if name not in self._names_read]

    def wrong_shape(self, part: str) -> StartupError:
        return wrong_shape(self._full_name(part), self._files.tensor(self._name(part)))

    def invalid(self, part: str, problem: str) -> StartupError:
        return StartupError(f"{self._full_name(part)} {problem}.")

    def _map(self, part: str, dtypes: Collection[torch.dtype]) -> torch.Tensor:
        tensor = self._files.tensor(self._name(part))
        self._names_read.add(self._name(part))
        if tensor.dtype not in dtypes:
            expected = " or ".join(map(type_name, dtypes))
            raise self.invalid(part, f"is stored as {type_name(tensor.dtype)}, not as {expected}")
        # One scale may serve all experts.
        if self._expert is None or tensor.shape in ((), (1,)):
            return tensor
        if self._expert >= len(tensor):
            raise self.wrong_shape(part)
        return tensor[self._expert]

    def _name(self, part: str) -> str:
        if not self.is_stacked:
            return f"{self.module}.{part}"
        # Beside the parameter `down_proj`, its scale is `down_proj_weight_scale` or `down_proj_scale`.
        name = f"{self.module}_{part}"
        if name in self._files or not part.startswith("weight"):
            return name
        return self.module + part.removeprefix("weight")

    def _full_name(self, part: str) -> str:
        return self._files.full_name(self._name(part))


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def wrong_shape(full_name: str, tensor: torch.Tensor) -> StartupError:
    return StartupError(f"{full_name} has shape {list(tensor.shape)}, which config.json contradicts.")
