"""The few fused operations that layers are written against. Each back end implements them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeVar

import torch

from gpu_workers.layers.lora import Origin
from gpu_workers.layers.weight import Weight

Activation = Literal["none", "silu", "gelu_tanh", "sigmoid"]
# A back end's handle on activations: one row for each token of the batch.
Rows = TypeVar("Rows")
# A FusedLinear, or one for each expert, in a back end's own layout.
PackedLinear = Any
PackedExperts = Any
# A back end's handle on the experts that each token of the batch goes to, and their weights.
Routing = Any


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

    weight: Weight
    bias: torch.Tensor | None = None
    origin: Origin = ()

    @property
    def tensor(self) -> torch.Tensor:
        """The weight, where it is known to be dense."""
        assert isinstance(self.weight, torch.Tensor)
        return self.weight


@dataclass(frozen=True)
class ClampedSwiGLU:
    """gpt-oss's gating: g sigmoid(alpha g) (u + 1), with the gate g at most `limit`, and u within it."""

    alpha: float
    limit: float


@dataclass(frozen=True)
class FusedLinear:
    """scale activation(proj(norm(x))). If gated, `proj` is gate_proj, and up_proj(norm(x)) multiplies it."""

    proj: Linear
    norm: Norm | None = None
    activation: Activation = "none"
    up_proj: Linear | None = None
    scale: float = 1.0
    # In place of `activation`.
    clamped_swiglu: ClampedSwiGLU | None = None
    # An embedding or a head, which suffers most from rounding.
    is_vocabulary: bool = False


@dataclass(frozen=True)
class AttentionSpec:
    """One layer's attention on one rank. Its input rows hold all query, then key, then value heads."""

    # In the KVCacheSpec's layers.
    cache_index: int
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
    v_norm: Norm | None = None
    # For each head, one more logit for its softmax, which has no value.
    sinks: torch.Tensor | None = None
    # For each position, a factor on `scale`.
    query_scales: torch.Tensor | None = None
    # Its input holds only queries, and it reads what an earlier layer cached.
    shares_kv: bool = False


@dataclass(frozen=True)
class RouterSpec:
    """How a row of router logits picks experts and weighs them. Ties go to the lower id."""

    num_experts: int
    top_k: int
    scoring: Literal["softmax", "sigmoid"]
    # The chosen experts' scores are divided by their sum.
    renormalize: bool
    # For each expert: a factor on its weight, and what is added to its score only for choosing.
    expert_scales: torch.Tensor
    selection_bias: torch.Tensor | None = None
    # Only experts of the best groups can be chosen. A group counts by its best two scores.
    num_groups: int = 1
    top_k_groups: int = 1


@dataclass(frozen=True)
class ConvSpec:
    """A causal convolution over positions, of each column alone. Its state is the last inputs."""

    # In the KVCacheSpec's state shapes.
    state_index: int
    # [tap, column], from the oldest input to the newest.
    weight: torch.Tensor
    bias: torch.Tensor | None
    activation: Activation


@dataclass(frozen=True)
class DeltaRuleSpec:
    """One layer's gated delta rule on one rank. Each value head's state is a matrix of keys by values."""

    state_index: int
    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    # For each value head. A step multiplies the state by exp(-decay_rate softplus(a + dt_bias)).
    decay_rates: torch.Tensor
    dt_bias: torch.Tensor


class WeightPacker(Protocol):
    """What loading a model needs of a back end."""

    device: torch.device
    # Of the packed weights.
    dtype: torch.dtype

    def pack(self, linear: FusedLinear) -> PackedLinear: ...

    def pack_router(self, linear: FusedLinear) -> PackedLinear:
        """Never quantized, since a small error can pick another expert."""

    def pack_experts(self, experts: Iterable[FusedLinear], top_k: int) -> PackedExperts:
        """They differ only in their weights and biases."""


class Operations(Protocol[Rows]):
    """Where there is a `residual`, it is added to the result."""

    def embed(
        self,
        table: PackedLinear,
        shard: range,
        by_position: bool = False,
        residual: Rows | None = None,
        module: str = "",
    ) -> Rows:
        """Looks up each row's token, or its position. An index outside `shard` gives zeros.

        A row's adapter adds what it has for `module`, as it does for the origin of a linear.
        """

    def linear(self, rows: Rows, weight: PackedLinear, residual: Rows | None = None) -> Rows: ...

    def attention(self, qkv: Rows, spec: AttentionSpec) -> Rows:
        """Writes the batch's keys and values to the cache, then attends from the cache."""

    def slice_columns(self, rows: Rows, columns: range, residual: Rows | None = None) -> Rows: ...

    def all_gather(self, rows: Rows, shards: list[range], only_feeds_matmul: bool = False) -> Rows:
        """Every rank's columns, side by side. What only feeds a matmul may be rounded as that would."""

    def select_logits_rows(self, rows: Rows) -> Rows:
        """Keeps only the rows in the batch's `logits_indices`."""

    def norm(self, rows: Rows, norm: Norm, residual: Rows | None = None) -> Rows:
        """Of each run of columns as wide as the norm's weight: the whole row, or each head."""

    def scale(self, rows: Rows, factor: float, residual: Rows | None = None) -> Rows: ...

    def softcap(self, rows: Rows, cap: float) -> Rows:
        """cap tanh(rows / cap)."""

    def gate(self, rows: Rows, gates: Rows, activation: Activation, residual: Rows | None = None) -> Rows:
        """rows activation(gates). One column of gates serves a whole row."""

    def concatenate(self, parts: list[Rows]) -> Rows: ...

    def route(self, logits: Rows, spec: RouterSpec) -> Routing: ...

    def experts_up(self, rows: Rows, experts: PackedExperts, routing: Routing) -> Rows:
        """Gives `top_k` rows for each token, in an order that is the same on every rank."""

    def experts_down(
        self, rows: Rows, experts: PackedExperts, routing: Routing, residual: Rows | None = None
    ) -> Rows:
        """Takes such rows, and gives each token the weighted sum over its experts, in order of id."""

    def causal_conv(self, rows: Rows, spec: ConvSpec) -> Rows: ...

    def gated_delta_rule(self, qkv: Rows, gates: Rows, spec: DeltaRuleSpec) -> Rows:
        """`qkv` holds all query, key and value heads; `gates` each value head's b, then each one's a."""


def gather_shards(
    ops: Operations[Rows], shard: Rows, shards: list[range], only_feeds_matmul: bool = False
) -> Rows:
    """All columns of a sharded activation. With one rank, that is the activation itself."""
    return ops.all_gather(shard, shards, only_feeds_matmul) if len(shards) > 1 else shard


def take_shard(ops: Operations[Rows], rows: Rows, shards: list[range], rank: int) -> Rows:
    return ops.slice_columns(rows, shards[rank]) if len(shards) > 1 else rows
