"""The few fused operations that layers are written against. Each back end implements them."""

from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeVar

import torch

Activation = Literal["none", "silu", "gelu_tanh"]
# A back end's handle on activations: one row for each token of the batch.
Rows = TypeVar("Rows")
# A FusedLinear in a back end's own layout.
PackedLinear = Any


@dataclass(frozen=True)
class Norm:
    weight: torch.Tensor
    bias: torch.Tensor | None
    eps: float
    # Otherwise it is an RMS norm.
    is_layer_norm: bool


@dataclass(frozen=True)
class Linear:
    """`weight` is [outputs, inputs]."""

    weight: torch.Tensor
    bias: torch.Tensor | None = None


@dataclass(frozen=True)
class FusedLinear:
    """activation(proj(norm(x))). In a gated MLP `proj` is gate_proj, and up_proj(norm(x)) multiplies it."""

    proj: Linear
    norm: Norm | None = None
    activation: Activation = "none"
    up_proj: Linear | None = None


@dataclass(frozen=True)
class AttentionSpec:
    """One layer's attention on one rank. Its input rows hold all query, then key, then value heads."""

    layer_index: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    # How many tokens a token sees, itself included. 0 for all.
    sliding_window: int
    # [position, cosines then sines]. Dimension i pairs with i plus half the table's width.
    rotary_table: torch.Tensor | None
    q_norm: Norm | None
    k_norm: Norm | None


class WeightPacker(Protocol):
    """What loading a model needs of a back end."""

    device: torch.device
    # Of the packed weights.
    dtype: torch.dtype

    def pack(self, linear: FusedLinear) -> PackedLinear: ...


class Operations(Protocol[Rows]):
    """Where there is a `residual`, it is added to the result."""

    def embed(
        self, table: PackedLinear, shard: range, by_position: bool = False, residual: Rows | None = None
    ) -> Rows:
        """Looks up each row's token, or its position. An index outside `shard` gives zeros."""

    def linear(self, rows: Rows, weight: PackedLinear, residual: Rows | None = None) -> Rows: ...

    def attention(self, qkv: Rows, spec: AttentionSpec) -> Rows:
        """Writes the batch's keys and values to the cache, then attends from the cache."""

    def slice_columns(self, rows: Rows, columns: range, residual: Rows | None = None) -> Rows: ...

    def all_gather(self, rows: Rows, shards: list[range]) -> Rows:
        """Every rank's columns, side by side."""

    def select_logits_rows(self, rows: Rows) -> Rows:
        """Keeps only the rows in the batch's `logits_indices`."""


def gather_shards(ops: Operations[Rows], shard: Rows, shards: list[range]) -> Rows:
    """All columns of a sharded activation. With one rank, that is the activation itself."""
    return ops.all_gather(shard, shards) if len(shards) > 1 else shard
