"""The dense feed-forward half of a decoder layer, gated or not."""

from dataclasses import dataclass

from gpu_workers.layers.operations import Operations, PackedLinear, Rows, gather_shards


@dataclass(frozen=True)
class MLP:
    # With the norm before it and the activation fused in. Without a gate, it is only up_proj.
    gate_up_proj: PackedLinear
    down_proj: PackedLinear
    intermediate_shards: list[range]

    def forward(self, ops: Operations[Rows], hidden_states: Rows, residual: Rows | None) -> Rows:
        """This rank's shard of the output, added to `residual`."""
        intermediate = ops.linear(hidden_states, self.gate_up_proj)
        intermediate = gather_shards(ops, intermediate, self.intermediate_shards, only_feeds_matmul=True)
        return ops.linear(intermediate, self.down_proj, residual=residual)
