"""Self-attention, sharded by KV head."""

from dataclasses import dataclass

from gpu_workers.layers.operations import (
    AttentionSpec,
    Norm,
    Operations,
    PackedLinear,
    Rows,
    gather_shards,
    take_shard,
)


@dataclass(frozen=True)
class NormsOverAllHeads:
    """As in Olmo: one norm over all query heads, and one over all key heads. So a group must gather them."""

    q_norm: Norm
    k_norm: Norm
    q_shards: list[range]
    kv_shards: list[range]
    rank: int

    def forward(self, ops: Operations[Rows], qkv: Rows) -> Rows:
        q_end = len(self.q_shards[self.rank])
        k_end = q_end + len(self.kv_shards[self.rank])
        queries = self._normalise(ops, ops.slice_columns(qkv, range(q_end)), self.q_norm, self.q_shards)
        keys = self._normalise(ops, ops.slice_columns(qkv, range(q_end, k_end)), self.k_norm, self.kv_shards)
        values = ops.slice_columns(qkv, range(k_end, k_end + len(self.kv_shards[self.rank])))
        return ops.concatenate([queries, keys, values])

    def _normalise(self, ops: Operations[Rows], shard: Rows, norm: Norm, shards: list[range]) -> Rows:
        return take_shard(ops, ops.norm(gather_shards(ops, shard, shards), norm), shards, self.rank)


@dataclass(frozen=True)
class SelfAttention:
    # With the layer's input norm fused in.
    qkv_proj: PackedLinear
    spec: AttentionSpec
    norms_over_all_heads: NormsOverAllHeads | None
    # Its sigmoid multiplies the output.
    gate_proj: PackedLinear | None

    def forward(self, ops: Operations[Rows], hidden_states: Rows) -> Rows:
        """The output of this rank's heads."""
        qkv = ops.linear(hidden_states, self.qkv_proj)
        if self.norms_over_all_heads:
            qkv = self.norms_over_all_heads.forward(ops, qkv)
        attended = ops.attention(qkv, self.spec)
        if self.gate_proj is None:
            return attended
        return ops.gate(attended, ops.linear(hidden_states, self.gate_proj), "sigmoid")
