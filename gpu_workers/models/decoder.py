"""The transformer decoder that every family runs on, as one rank of a group sees it."""

from dataclasses import dataclass

from gpu_workers.kv_cache.spec import KVCacheSpec
from gpu_workers.layers.decoder_layer import DecoderLayer
from gpu_workers.layers.embedding import Embedding, LMHead
from gpu_workers.layers.operations import Operations, Rows, gather_shards


@dataclass(frozen=True)
class Decoder:
    embedding: Embedding
    layers: list[DecoderLayer]
    lm_head: LMHead
    kv_cache_spec: KVCacheSpec
    # The columns of the residual stream that each rank computes.
    hidden_shards: list[range]
    rank: int

    def forward(self, ops: Operations[Rows]) -> Rows:
        """The logits of the rows in the batch's `logits_indices`."""
        hidden_states = residual = self.embedding.forward(ops)
        if len(self.hidden_shards) > 1:
            residual = ops.slice_columns(hidden_states, self.hidden_shards[self.rank])
        for layer in self.layers:
            residual = layer.forward(ops, hidden_states, residual, is_last=layer is self.layers[-1])
            hidden_states = gather_shards(ops, residual, self.hidden_shards)
        return self.lm_head.forward(ops, hidden_states)
