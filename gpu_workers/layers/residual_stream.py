"""The hidden states between the halves of layers, as one rank of a group has them."""

from dataclasses import dataclass
from typing import Generic

from gpu_workers.layers.operations import Norm, Operations, Rows, gather_shards, take_shard


@dataclass(frozen=True)
class ResidualStream(Generic[Rows]):
    ops: Operations[Rows]
    # The columns that each rank computes.
    shards: list[range]
    rank: int
    # All columns, and this rank's.
    hidden_states: Rows
    shard: Rows

    @classmethod
    def begin(
        cls, ops: Operations[Rows], shards: list[range], rank: int, hidden_states: Rows
    ) -> "ResidualStream[Rows]":
        return cls(ops, shards, rank, hidden_states, take_shard(ops, hidden_states, shards, rank))

    def with_hidden_states(self, hidden_states: Rows) -> "ResidualStream[Rows]":
        return self.begin(self.ops, self.shards, self.rank, hidden_states)

    def with_shard(self, shard: Rows) -> "ResidualStream[Rows]":
        return ResidualStream(self.ops, self.shards, self.rank, self.gather(shard), shard)

    def add_normalised(self, output_shard: Rows, norm: Norm) -> "ResidualStream[Rows]":
        normalised = self.ops.norm(self.gather(output_shard), norm, residual=self.hidden_states)
        return self.with_hidden_states(normalised)

    def select_logits_rows(self) -> "ResidualStream[Rows]":
        return self.with_hidden_states(self.ops.select_logits_rows(self.hidden_states))

    def gather(self, shard: Rows) -> Rows:
        return gather_shards(self.ops, shard, self.shards)
