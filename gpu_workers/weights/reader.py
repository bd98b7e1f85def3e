"""What a model's loader asks of its files, whatever their format. Names are those of Transformers."""

from dataclasses import dataclass
from typing import Protocol

import torch

from gpu_workers.layers.operations import Linear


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


class WeightReader(Protocol):
    def has(self, tensor_name: str) -> bool: ...

    def read_linear(self, name: WeightName, layer: int, outputs: range, num_inputs: int) -> Linear:
        """A quantized weight stays quantized. `outputs` is empty on a rank that has none."""

    def read_tensor(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        """All of a small one, in float32."""
