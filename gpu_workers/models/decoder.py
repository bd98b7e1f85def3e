"""The transformer decoder that every family runs on, as one rank of a group sees it."""

from dataclasses import dataclass
from typing import Any

from gpu_workers.backends.interface import Attention, CacheShape, Operations, Rows


@dataclass(frozen=True)
class Shares:
    """The output columns that each rank computes, for each kind of activation."""

    rank: int
    kv_heads: list[range]
    attended: list[range]
    hidden: list[range]
    mlp: list[range]
    vocabulary: list[range]
    positions: list[range]


@dataclass(frozen=True)
class Layer:
    query_key_value: Any
    attention: Attention
    attention_output: Any
    mlp_input: Any
    mlp_output: Any


@dataclass(frozen=True)
class Decoder:
    shares: Shares
    embedding: Any
    positions: Any | None
    layers: list[Layer]
    head: Any
    # What rounding took from a head that was stored more finely than the back end holds it.
    head_remainder: Any | None
    parallel_residual: bool
    cache_shape: CacheShape

    def forward(self, operations: Operations[Rows, Any]) -> Rows:
        """The logits of the batch's output rows. `own` is this rank's columns of `hidden`."""
        shares, linear = self.shares, operations.linear

        def whole(part: Rows, columns: list[range]) -> Rows:
            return operations.gather(part, columns) if len(columns) > 1 else part

        hidden, own = self._embed(operations)
        for layer in self.layers:
            attended = operations.attention(linear(hidden, layer.query_key_value), layer.attention)
            if layer is self.layers[-1]:
                # The cache is now complete, so only rows that give logits need go on.
                hidden, own, attended = map(operations.select_outputs, (hidden, own, attended))
            own = linear(whole(attended, shares.attended), layer.attention_output, residual=own)
            expanded = linear(
                hidden if self.parallel_residual else whole(own, shares.hidden), layer.mlp_input
            )
            own = linear(whole(expanded, shares.mlp), layer.mlp_output, residual=own)
            hidden = whole(own, shares.hidden)
        remainder = None if self.head_remainder is None else linear(hidden, self.head_remainder)
        return whole(linear(hidden, self.head, residual=remainder), shares.vocabulary)

    def _embed(self, operations: Operations[Rows, Any]) -> tuple[Rows, Rows]:
        shares = self.shares
        found = operations.embed(self.embedding, shares.vocabulary[shares.rank])
        if self.positions is not None:
            found = operations.embed(
                self.positions, shares.positions[shares.rank], by_position=True, residual=found
            )
        if len(shares.hidden) == 1:
            return found, found
        # One rank holds each entry and the others give zeros, so adding their rows is exact.
        width = shares.hidden[-1].stop
        places = [range(rank * width, (rank + 1) * width) for rank in range(len(shares.hidden))]
        everyone = operations.gather(found, places)
        hidden = operations.columns(everyone, places[0])
        for place in places[1:]:
            hidden = operations.columns(everyone, place, residual=hidden)
        return hidden, operations.columns(hidden, shares.hidden[shares.rank])
