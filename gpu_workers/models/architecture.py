"""The description of a model that the decoder is built from."""

from dataclasses import dataclass
from typing import Any

from gpu_workers.backends.interface import Activation
from gpu_workers.models.rotary import Rotary
from gpu_workers.models.support import NoKernels

Config = dict[str, Any]


@dataclass(frozen=True)
class Stored:
    """A weight in the checkpoint, less its `.weight` ending. `{}` stands for the layer number."""

    name: str
    # Stored as [inputs, outputs].
    transposed: bool = False
    # Where its outputs start, in a tensor that holds several weights.
    offset: int = 0


@dataclass(frozen=True)
class Layout:
    embedding: Stored
    attention_norm: Stored
    query: Stored
    key: Stored
    value: Stored
    attention_output: Stored
    # None when attention and the MLP both read the layer's input, through one norm.
    mlp_norm: Stored | None
    activated: Stored
    # What a gated MLP multiplies its activation by.
    multiplier: Stored | None
    mlp_output: Stored
    final_norm: Stored
    head: Stored = Stored("lm_head")
    positions: Stored | None = None
    query_norm: Stored | None = None
    key_norm: Stored | None = None


@dataclass(frozen=True)
class Architecture:
    layout: Layout
    vocabulary: int
    context: int
    hidden_size: int
    mlp_size: int
    query_heads: int
    kv_heads: int
    head_size: int
    # For each layer: how far back it attends (0 for all the way), and its score scale.
    windows: tuple[int, ...]
    scales: tuple[float, ...]
    activation: Activation
    norm_epsilon: float
    centred_norm: bool
    rotary: Rotary | None
    tied: bool

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def layer_parameters(self) -> int:
        """Of all layers' matrices."""
        attention = 2 * (self.query_heads + self.kv_heads) * self.head_size
        mlp = (3 if self.layout.multiplier else 2) * self.mlp_size
        return self.layers * self.hidden_size * (attention + mlp)

    @property
    def parameters(self) -> int:
        return self.layer_parameters + (1 if self.tied else 2) * self.vocabulary * self.hidden_size


def activation_named(name: str) -> Activation:
    if name in ("silu", "swish"):
        return "silu"
    if name in ("gelu_new", "gelu_fast", "gelu_pytorch_tanh"):
        return "gelu_tanh"
    raise NoKernels(f"the activation {name}")
