"""One transformer layer: attention, then the MLP."""

from dataclasses import dataclass

from gpu_workers.layers.attention import SelfAttention
from gpu_workers.layers.mlp import MLP
from gpu_workers.layers.operations import Operations, Rows, gather_shards


@dataclass(frozen=True)
class DecoderLayer:
    self_attn: SelfAttention
    mlp: MLP
    hidden_shards: list[range]
    # As in GPT-J: the MLP reads the layer's input, and not attention's output.
    parallel_residual: bool

    def forward(self, ops: Operations[Rows], hidden_states: Rows, residual: Rows, is_last: bool) -> Rows:
        """`residual` is this rank's shard of `hidden_states`. Returns its shard of the layer's output."""
        attended = self.self_attn.attend(ops, hidden_states)
        if is_last:
            # The KV cache is now complete, so only rows that give logits need go on.
            hidden_states = ops.select_logits_rows(hidden_states)
            residual = ops.select_logits_rows(residual)
            attended = ops.select_logits_rows(attended)
        residual = self.self_attn.project(ops, attended, residual)
        if not self.parallel_residual:
            hidden_states = gather_shards(ops, residual, self.hidden_shards)
        return self.mlp.forward(ops, hidden_states, residual)
