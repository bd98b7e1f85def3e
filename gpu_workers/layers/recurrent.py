"""Mixers that keep a state of fixed size. Prefill and decode run the same recurrence, so their bits agree."""

from dataclasses import dataclass

from gpu_workers.layers.operations import ConvSpec, DeltaRuleSpec, Norm, Operations, PackedLinear, Rows


@dataclass(frozen=True)
class GatedDeltaNet:
    """Sharded by key head."""

    # Gives q, k and v, then z, then b and a. With the layer's input norm fused in.
    in_proj: PackedLinear
    conv: ConvSpec
    delta_rule: DeltaRuleSpec
    # Of each value head.
    output_norm: Norm

    def forward(self, ops: Operations[Rows], hidden_states: Rows) -> Rows:
        """The output of this rank's heads."""
        num_value_heads = self.delta_rule.num_value_heads
        qkv_end = self.conv.weight.shape[1]
        z_end = qkv_end + num_value_heads * self.delta_rule.value_dim
        projected = ops.linear(hidden_states, self.in_proj)
        qkv = ops.causal_conv(ops.slice_columns(projected, range(qkv_end)), self.conv)
        gates = ops.slice_columns(projected, range(z_end, z_end + 2 * num_value_heads))
        output = ops.norm(ops.gated_delta_rule(qkv, gates, self.delta_rule), self.output_norm)
        return ops.gate(output, ops.slice_columns(projected, range(qkv_end, z_end)), "silu")


@dataclass(frozen=True)
class ShortConv:
    """LFM2's gated convolution, C conv(B x), sharded by column."""

    # Both have the layer's input norm fused in. The first is gated, and so gives the product.
    bx_proj: PackedLinear
    c_proj: PackedLinear
    conv: ConvSpec

    def forward(self, ops: Operations[Rows], hidden_states: Rows) -> Rows:
        convolved = ops.causal_conv(ops.linear(hidden_states, self.bx_proj), self.conv)
        return ops.gate(convolved, ops.linear(hidden_states, self.c_proj), "none")
