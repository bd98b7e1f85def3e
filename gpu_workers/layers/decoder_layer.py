"""One layer: a mixer, which looks at earlier tokens, and then a feed-forward, which does not."""

from dataclasses import dataclass

from gpu_workers.layers.attention import SelfAttention
from gpu_workers.layers.experts import MixtureOfExperts
from gpu_workers.layers.mlp import MLP
from gpu_workers.layers.operations import Norm, PackedLinear, Rows, gather_shards
from gpu_workers.layers.per_layer_input import PerLayerInput
from gpu_workers.layers.recurrent import GatedDeltaNet, ShortConv
from gpu_workers.layers.residual_stream import ResidualStream

Mixer = SelfAttention | GatedDeltaNet | ShortConv


@dataclass(frozen=True)
class ExpertsBesideMLP:
    """As in Gemma 4: both read the layer's input, and their outputs are normalised and added."""

    mlp: MLP
    mlp_post_norm: Norm
    experts: MixtureOfExperts
    experts_post_norm: Norm

    def forward(self, stream: ResidualStream[Rows]) -> Rows:
        """All columns of the sum."""
        ops = stream.ops
        dense = stream.gather(self.mlp.forward(ops, stream.hidden_states, None))
        sparse = stream.gather(self.experts.forward(ops, stream.hidden_states, None))
        return ops.norm(sparse, self.experts_post_norm, residual=ops.norm(dense, self.mlp_post_norm))


@dataclass(frozen=True)
class DecoderLayer:
    mixer: Mixer
    # The columns of the mixer's output that each rank computes.
    mixer_shards: list[range]
    o_proj: PackedLinear
    feed_forward: MLP | MixtureOfExperts | ExpertsBesideMLP
    # Of each half's output, before it is added. The norms before each half are fused into it.
    post_mixer_norm: Norm | None
    post_feed_forward_norm: Norm | None
    # As in GPT-J: the feed-forward reads the layer's input, and not the mixer's output.
    parallel_residual: bool
    per_layer_input: PerLayerInput | None
    output_scale: float

    def forward(
        self, stream: ResidualStream[Rows], per_layer_inputs: Rows | None, is_last: bool
    ) -> ResidualStream[Rows]:
        ops = stream.ops
        mixed = self.mixer.forward(ops, stream.hidden_states)
        if is_last:
            # The cache is now complete, so only rows that give logits need go on.
            stream, mixed = stream.select_logits_rows(), ops.select_logits_rows(mixed)
            if per_layer_inputs is not None:
                per_layer_inputs = ops.select_logits_rows(per_layer_inputs)
        stream = self._add_mixer_output(
            stream, gather_shards(ops, mixed, self.mixer_shards, only_feeds_matmul=True)
        )
        stream = self._add_feed_forward(stream)
        if self.per_layer_input and per_layer_inputs is not None:
            stream = self.per_layer_input.forward(stream, per_layer_inputs)
        if self.output_scale != 1:
            stream = stream.with_hidden_states(ops.scale(stream.hidden_states, self.output_scale))
        return stream

    def _add_mixer_output(self, stream: ResidualStream[Rows], mixed: Rows) -> ResidualStream[Rows]:
        ops = stream.ops
        if self.post_mixer_norm:
            return stream.add_normalised(ops.linear(mixed, self.o_proj), self.post_mixer_norm)
        shard = ops.linear(mixed, self.o_proj, residual=stream.shard)
        if self.parallel_residual:
            return ResidualStream(ops, stream.shards, stream.rank, stream.hidden_states, shard)
        return stream.with_shard(shard)

    def _add_feed_forward(self, stream: ResidualStream[Rows]) -> ResidualStream[Rows]:
        ops, feed_forward, post_norm = stream.ops, self.feed_forward, self.post_feed_forward_norm
        if isinstance(feed_forward, ExpertsBesideMLP):
            assert post_norm
            total = ops.norm(feed_forward.forward(stream), post_norm, residual=stream.hidden_states)
            return stream.with_hidden_states(total)
        if post_norm:
            return stream.add_normalised(feed_forward.forward(ops, stream.hidden_states, None), post_norm)
        return stream.with_shard(feed_forward.forward(ops, stream.hidden_states, stream.shard))
