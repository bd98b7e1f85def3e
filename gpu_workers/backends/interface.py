"""What a back end provides. Models are written against this and nothing else."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeVar

import torch

from gpu_workers.batch import Batch, Draw, Pick
from gpu_workers.group.collectives import Group

Activation = Literal["none", "silu", "gelu_tanh"]
CPU = torch.device("cpu")
Rows = TypeVar("Rows")
Weight = TypeVar("Weight", contravariant=True)


@dataclass(frozen=True)
class Norm:
    """RMS norm, or layer norm when `centred`."""

    scale: torch.Tensor
    shift: torch.Tensor | None
    epsilon: float
    centred: bool


@dataclass(frozen=True)
class Affine:
    """`weight` is [outputs, inputs]."""

    weight: torch.Tensor
    bias: torch.Tensor | None = None


@dataclass(frozen=True)
class Projection:
    """activation(affine(norm(x))), times multiplier(norm(x)) when there is one."""

    affine: Affine
    norm: Norm | None = None
    activation: Activation = "none"
    multiplier: Affine | None = None


@dataclass(frozen=True)
class Attention:
    """One layer's attention, over rows that hold all query, then key, then value heads."""

    layer: int
    query_heads: int
    kv_heads: int
    head_size: int
    scale: float
    # How many tokens a token sees, itself included. 0 for all.
    window: int
    # [position, cosines then sines]. Dimension i pairs with i plus half the table's width.
    rotary: torch.Tensor | None
    query_norm: Norm | None
    key_norm: Norm | None


@dataclass(frozen=True)
class CacheShape:
    layers: int
    kv_heads: int
    head_size: int


@dataclass(frozen=True)
class Capacity:
    """The most that any step will ask for."""

    rows: int
    output_rows: int
    vocabulary: int
    positions: int
    blocks: int


@dataclass(frozen=True)
class Pace:
    """How much work suits one step on this hardware."""

    # Multiply-adds in the longest step, and the bounds on its rows.
    step_work: float
    least_rows: int
    most_rows: int
    # Prompt tokens that a step can take on without holding its streams up for long.
    prefill_rows: int
    # Up to this many rows cost little more than one, since reading the weights takes the time.
    spare_rows: int

    @classmethod
    def of_processor(cls, threads: int, spare_rows: int = 8) -> "Pace":
        """The longest step takes a second or two."""
        return cls(80e9 * threads, 32, 512, max(32, min(128, 16 * threads)), spare_rows)

    def step_rows(self, work_per_token: int) -> int:
        return max(self.least_rows, min(self.most_rows, int(self.step_work / work_per_token)))


class Operations(Protocol[Rows, Weight]):
    """`Rows` stands for activations, and `Weight` for what `Backend.pack` returned."""

    def embed(
        self, table: Weight, held: range, by_position: bool = False, residual: Rows | None = None
    ) -> Rows:
        """The table has the entries `held`, and gives zeros for any other."""

    def columns(self, rows: Rows, wanted: range, residual: Rows | None = None) -> Rows: ...

    def gather(self, rows: Rows, shares: list[range]) -> Rows:
        """Every rank's columns, side by side."""

    def linear(self, rows: Rows, weight: Weight, residual: Rows | None = None) -> Rows: ...

    def attention(self, rows: Rows, attention: Attention) -> Rows:
        """Writes the batch's keys and values to the cache, then attends from the cache."""

    def select_outputs(self, rows: Rows) -> Rows:
        """Keeps only the batch's output rows."""


Forward = Callable[[Operations[Any, Any]], Any]


class Executor(Protocol):
    """A model with its cache and buffers."""

    def forward(self, batch: Batch) -> None: ...

    def logits(self) -> torch.Tensor:
        """Of the last batch's output rows."""

    def sample(self, draws: list[Draw]) -> list[Pick]: ...


class Backend(Protocol):
    name: str
    # Whether a row's bits are independent of everything else in the step.
    deterministic: bool
    device: torch.device
    # Of the weights.
    dtype: torch.dtype
    pace: Pace
    weight_bytes: int

    def pack(self, projection: Projection) -> Any: ...

    def block_bytes(self, shape: CacheShape) -> int: ...

    def warm_up(self, forward: Forward, shape: CacheShape, capacity: Capacity, group: Group) -> None:
        """Takes whatever memory steps will need, before the cache is sized from the rest."""

    def prepare(self, forward: Forward, shape: CacheShape, capacity: Capacity, group: Group) -> Executor: ...


@dataclass(frozen=True)
class Weights:
    """One rank's share of a model, in memory and waiting for a cache."""

    backend: str
    deterministic: bool
    dtype: torch.dtype
    pace: Pace
    weight_bytes: int
    block_bytes: int
    vocabulary: int
    context: int
    # Multiply-adds.
    work_per_token: int
    prepare: Callable[[Capacity], Executor]
    warm_up: Callable[[Capacity], None] = lambda capacity: None
    device: torch.device = CPU
