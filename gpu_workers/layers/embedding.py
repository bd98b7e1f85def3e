"""The input embedding and the output head, both sharded by vocabulary."""

from dataclasses import dataclass

from gpu_workers.layers.operations import Operations, PackedLinear, Rows, gather_shards


@dataclass(frozen=True)
class Embedding:
    tokens: PackedLinear
    # Learned position embeddings, in models that have them.
    positions: PackedLinear | None
    # The entries of each table that this rank holds.
    token_shard: range
    position_shard: range
    hidden_size: int
    num_ranks: int
    scale: float = 1.0
    # The name by which an adapter knows `tokens`.
    module: str = ""

    def forward(self, ops: Operations[Rows]) -> Rows:
        embedded = ops.embed(self.tokens, self.token_shard, module=self.module)
        if self.scale != 1:
            embedded = ops.scale(embedded, self.scale)
        if self.positions is not None:
            embedded = ops.embed(self.positions, self.position_shard, by_position=True, residual=embedded)
        return embedded if self.num_ranks == 1 else self._sum_over_ranks(ops, embedded)

    def _sum_over_ranks(self, ops: Operations[Rows], embedded: Rows) -> Rows:
        """One rank holds each entry and the others give zeros, so the sum has the bits of one rank's."""
        width = self.hidden_size
        columns_by_rank = [range(rank * width, (rank + 1) * width) for rank in range(self.num_ranks)]
        side_by_side = ops.all_gather(embedded, columns_by_rank)
        total = ops.slice_columns(side_by_side, columns_by_rank[0])
        for columns in columns_by_rank[1:]:
            total = ops.slice_columns(side_by_side, columns, residual=total)
        return total


@dataclass(frozen=True)
class LMHead:
    # With the final norm fused in.
    weight: PackedLinear
    # What packing rounded off a head that was stored more finely than the back end holds it.
    rounding_error: PackedLinear | None
    vocab_shards: list[range]
    softcap: float | None

    def forward(self, ops: Operations[Rows], hidden_states: Rows) -> Rows:
        correction = None
        if self.rounding_error is not None:
            correction = ops.linear(hidden_states, self.rounding_error)
        logits = ops.linear(hidden_states, self.weight, residual=correction)
        if self.softcap:
            logits = ops.softcap(logits, self.softcap)
        return gather_shards(ops, logits, self.vocab_shards)
