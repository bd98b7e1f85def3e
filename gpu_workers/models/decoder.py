"""The decoder that every family runs on, as one rank of a group sees it."""

from dataclasses import dataclass

from gpu_workers.kv_cache.spec import KVCacheSpec
from gpu_workers.layers.decoder_layer import DecoderLayer
from gpu_workers.layers.embedding import Embedding, LMHead
from gpu_workers.layers.lora import LoraTargets
from gpu_workers.layers.operations import Operations, Rows
from gpu_workers.layers.per_layer_input import PerLayerEmbedding
from gpu_workers.layers.residual_stream import ResidualStream


@dataclass(frozen=True)
class Decoder:
    embedding: Embedding
    per_layer_embedding: PerLayerEmbedding | None
    layers: list[DecoderLayer]
    lm_head: LMHead
    kv_cache_spec: KVCacheSpec
    # The columns of the residual stream that each rank computes.
    hidden_shards: list[range]
    rank: int
    lora_targets: LoraTargets

    def forward(self, ops: Operations[Rows]) -> Rows:
        """The logits of the rows in the batch's `logits_indices`."""
        stream = ResidualStream.begin(ops, self.hidden_shards, self.rank, self.embedding.forward(ops))
        per_layer_inputs = None
        if self.per_layer_embedding:
            per_layer_inputs = self.per_layer_embedding.forward(ops, stream.hidden_states)
        for layer in self.layers:
            stream = layer.forward(stream, per_layer_inputs, is_last=layer is self.layers[-1])
        return self.lm_head.forward(ops, stream.hidden_states)
