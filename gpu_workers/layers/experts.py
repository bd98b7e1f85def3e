"""A mixture of experts. Every rank routes alike, and holds a shard of each expert."""

from dataclasses import dataclass

from gpu_workers.layers.mlp import MLP
from gpu_workers.layers.operations import (
    Operations,
    PackedExperts,
    PackedLinear,
    RouterSpec,
    Rows,
    gather_shards,
)


@dataclass(frozen=True)
class MixtureOfExperts:
    # Each part that reads the layer's input has the norm before it fused in.
    router: PackedLinear
    # What packing rounded off a router that was stored more finely than the back end holds it.
    router_rounding_error: PackedLinear | None
    router_spec: RouterSpec
    gate_up_proj: PackedExperts
    down_proj: PackedExperts
    intermediate_shards: list[range]
    # Every token goes through it. The sigmoid of the gate's one output multiplies it.
    shared_expert: MLP | None
    shared_expert_gate: PackedLinear | None

    def forward(self, ops: Operations[Rows], hidden_states: Rows, residual: Rows | None) -> Rows:
        """This rank's shard of the output, added to `residual`."""
        if self.shared_expert:
            residual = self._add_shared_expert(ops, self.shared_expert, hidden_states, residual)
        correction = None
        if self.router_rounding_error is not None:
            correction = ops.linear(hidden_states, self.router_rounding_error)
        routing = ops.route(ops.linear(hidden_states, self.router, residual=correction), self.router_spec)
        intermediate = ops.experts_up(hidden_states, self.gate_up_proj, routing)
        intermediate = gather_shards(ops, intermediate, self.intermediate_shards, only_feeds_matmul=True)
        return ops.experts_down(intermediate, self.down_proj, routing, residual=residual)

    def _add_shared_expert(
        self, ops: Operations[Rows], expert: MLP, hidden_states: Rows, residual: Rows | None
    ) -> Rows:
        if self.shared_expert_gate is None:
            return expert.forward(ops, hidden_states, residual)
        gate = ops.linear(hidden_states, self.shared_expert_gate)
        return ops.gate(expert.forward(ops, hidden_states, None), gate, "sigmoid", residual=residual)
