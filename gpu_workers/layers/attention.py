"""Self-attention, sharded by KV head."""

from dataclasses import dataclass

from gpu_workers.layers.operations import AttentionSpec, Operations, PackedLinear, Rows, gather_shards


@dataclass(frozen=True)
class SelfAttention:
    # With the layer's input norm fused in.
    qkv_proj: PackedLinear
    spec: AttentionSpec
    o_proj: PackedLinear
    # The columns of each rank's query heads.
    head_shards: list[range]

    def attend(self, ops: Operations[Rows], hidden_states: Rows) -> Rows:
        """The output of this rank's heads."""
        return ops.attention(ops.linear(hidden_states, self.qkv_proj), self.spec)

    def project(self, ops: Operations[Rows], attended: Rows, residual: Rows) -> Rows:
        """Adds the output projection of all heads to this rank's shard of the residual stream."""
        all_heads = gather_shards(ops, attended, self.head_shards)
        return ops.linear(all_heads, self.o_proj, residual=residual)
