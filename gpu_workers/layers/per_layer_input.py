"""Gemma 4's per-layer embeddings: a token has a short vector for each layer, which that layer gates in."""

from dataclasses import dataclass

from gpu_workers.layers.embedding import Embedding
from gpu_workers.layers.operations import Norm, Operations, PackedLinear, Rows, gather_shards
from gpu_workers.layers.residual_stream import ResidualStream


@dataclass(frozen=True)
class PerLayerEmbedding:
    embedding: Embedding
    # From the token's ordinary embedding.
    projection: PackedLinear
    projection_shards: list[range]
    # Of each layer's part.
    projection_norm: Norm

    def forward(self, ops: Operations[Rows], hidden_states: Rows) -> Rows:
        """All layers' inputs, side by side."""
        projected = gather_shards(ops, ops.linear(hidden_states, self.projection), self.projection_shards)
        total = ops.norm(projected, self.projection_norm, residual=self.embedding.forward(ops))
        return ops.scale(total, 2**-0.5)


@dataclass(frozen=True)
class PerLayerInput:
    # Of all layers' inputs.
    columns: range
    # Every rank has all of it, since it is small. With the activation fused in.
    gate_proj: PackedLinear
    projection: PackedLinear
    post_norm: Norm

    def forward(self, stream: ResidualStream[Rows], all_inputs: Rows) -> ResidualStream[Rows]:
        ops = stream.ops
        gates = ops.linear(stream.hidden_states, self.gate_proj)
        gated = ops.gate(ops.slice_columns(all_inputs, self.columns), gates, "none")
        return stream.add_normalised(ops.linear(gated, self.projection), self.post_norm)
