"""Reads one rank's shard of a checkpoint into a decoder."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from gpu_workers.distributed.shards import scale_shards, split_evenly
from gpu_workers.kv_cache.spec import KVCacheSpec
from gpu_workers.layers.attention import SelfAttention
from gpu_workers.layers.decoder_layer import DecoderLayer
from gpu_workers.layers.embedding import Embedding, LMHead
from gpu_workers.layers.mlp import MLP
from gpu_workers.layers.operations import AttentionSpec, FusedLinear, Linear, Norm, PackedLinear, WeightPacker
from gpu_workers.models.architecture import Architecture
from gpu_workers.models.decoder import Decoder
from gpu_workers.weights.checkpoint import Checkpoint, WeightName
from gpu_workers.weights.quantization import round_trip

# Back ends pad outputs to panels of about this many columns, so finer shards would gain nothing.
_SHARD_UNIT = 64


@dataclass(frozen=True)
class _ShardPlan:
    """For each dimension of the model, every rank's shard of it."""

    kv_heads: list[range]
    q_columns: list[range]
    kv_columns: list[range]
    hidden: list[range]
    intermediate: list[range]
    vocab: list[range]
    positions: list[range]


def _plan_shards(model: Architecture, num_ranks: int) -> _ShardPlan:
    kv_heads = split_evenly(model.num_kv_heads, num_ranks)
    queries_per_kv = model.num_heads // model.num_kv_heads
    return _ShardPlan(
        kv_heads=kv_heads,
        q_columns=scale_shards(kv_heads, queries_per_kv * model.head_dim),
        kv_columns=scale_shards(kv_heads, model.head_dim),
        # The first ranks have the extra heads, so the last get the extra columns.
        hidden=split_evenly(model.hidden_size, num_ranks, _SHARD_UNIT, extras_last=True),
        intermediate=split_evenly(model.intermediate_size, num_ranks, _SHARD_UNIT, extras_last=True),
        vocab=split_evenly(model.vocab_size, num_ranks, _SHARD_UNIT, extras_last=True),
        positions=split_evenly(model.max_model_len, num_ranks, _SHARD_UNIT),
    )


class DecoderLoader:
    def __init__(
        self, model: Architecture, checkpoint: Checkpoint, packer: WeightPacker, rank: int, num_ranks: int
    ) -> None:
        self._model = model
        self._names = model.weight_names
        self._checkpoint = checkpoint
        self._packer = packer
        self._rank = rank
        self._shards = _plan_shards(model, num_ranks)
        self._rotary_table = (
            model.rotary.table(model.max_model_len).to(packer.device) if model.rotary else None
        )

    def load(self, on_layer_loaded: Callable[[int, int], None] | None = None) -> Decoder:
        model, shards = self._model, self._shards
        embedding, lm_head = self._embedding_and_head()
        layers = []
        for index in range(model.num_layers):
            layers.append(self._layer(index))
            if on_layer_loaded:
                on_layer_loaded(len(layers), model.num_layers)
        cache_spec = KVCacheSpec(model.num_layers, len(shards.kv_heads[self._rank]), model.head_dim)
        return Decoder(embedding, layers, lm_head, cache_spec, shards.hidden, self._rank)

    def _embedding_and_head(self) -> tuple[Embedding, LMHead]:
        model, names, shards = self._model, self._names, self._shards
        table = head = self._read_linear(names.embed_tokens, 0, shards.vocab, model.hidden_size)
        # As in Transformers, a stored head that differs from the embedding wins over the config.
        if not model.tie_word_embeddings or self._checkpoint.has(names.lm_head):
            head = self._read_linear(names.lm_head, 0, shards.vocab, model.hidden_size)
        is_tied = head is table or (model.tie_word_embeddings and torch.equal(head.weight, table.weight))
        lm_head = self._lm_head(head)
        tokens = lm_head.weight if is_tied else self._pack(table)
        positions = None
        if names.embed_positions:
            positions = self._pack(
                self._read_linear(names.embed_positions, 0, shards.positions, model.hidden_size)
            )
        embedding = Embedding(
            tokens=tokens,
            positions=positions,
            token_shard=shards.vocab[self._rank],
            position_shard=shards.positions[self._rank],
            hidden_size=model.hidden_size,
            num_ranks=len(shards.hidden),
        )
        return embedding, lm_head

    def _lm_head(self, head: Linear) -> LMHead:
        dtype = self._packer.dtype
        norm = self._read_norm(self._names.final_norm, 0, self._model.hidden_size)
        packed, rounding_error = self._pack(head, norm), None
        if dtype != torch.float32 and head.weight.dtype not in (dtype, torch.bfloat16):
            # Final activations have huge outliers: without this, gpt2's logprobs are off by 0.8.
            rounding_error = self._pack(Linear(head.weight - round_trip(head.weight, dtype)), norm)
        return LMHead(packed, rounding_error, self._shards.vocab)

    def _layer(self, index: int) -> DecoderLayer:
        input_norm = self._read_norm(self._names.input_layernorm, index, self._model.hidden_size)
        mlp_norm = self._read_norm(self._names.post_attention_layernorm, index, self._model.hidden_size)
        return DecoderLayer(
            self_attn=self._self_attention(index, input_norm),
            mlp=self._mlp(index, mlp_norm or input_norm),
            hidden_shards=self._shards.hidden,
            parallel_residual=mlp_norm is None,
        )

    def _self_attention(self, index: int, norm: Norm | None) -> SelfAttention:
        model, names, shards = self._model, self._names, self._shards
        q_proj = self._read_linear(names.q_proj, index, shards.q_columns, model.hidden_size)
        k_proj = self._read_linear(names.k_proj, index, shards.kv_columns, model.hidden_size)
        v_proj = self._read_linear(names.v_proj, index, shards.kv_columns, model.hidden_size)
        qkv_proj = _concatenate([self._deinterleave(q_proj), self._deinterleave(k_proj), v_proj])
        o_proj = self._read_linear(names.o_proj, index, shards.hidden, model.num_heads * model.head_dim)
        spec = AttentionSpec(
            layer_index=index,
            num_heads=len(shards.q_columns[self._rank]) // model.head_dim,
            num_kv_heads=len(shards.kv_heads[self._rank]),
            head_dim=model.head_dim,
            scale=model.attention_scales[index],
            sliding_window=model.sliding_windows[index],
            rotary_table=self._rotary_table,
            q_norm=self._read_norm(names.q_norm, index, model.head_dim),
            k_norm=self._read_norm(names.k_norm, index, model.head_dim),
        )
        return SelfAttention(self._pack(qkv_proj, norm), spec, self._pack(o_proj), shards.q_columns)

    def _mlp(self, index: int, norm: Norm | None) -> MLP:
        model, names, shards = self._model, self._names, self._shards
        up_proj = self._read_linear(names.up_proj, index, shards.intermediate, model.hidden_size)
        if names.gate_proj:
            gate_proj = self._read_linear(names.gate_proj, index, shards.intermediate, model.hidden_size)
            gate_up_proj = self._packer.pack(FusedLinear(gate_proj, norm, model.activation, up_proj))
        else:
            gate_up_proj = self._packer.pack(FusedLinear(up_proj, norm, model.activation))
        down_proj = self._read_linear(names.down_proj, index, shards.hidden, model.intermediate_size)
        return MLP(gate_up_proj, self._pack(down_proj), shards.intermediate)

    def _pack(self, linear: Linear, norm: Norm | None = None) -> PackedLinear:
        return self._packer.pack(FusedLinear(linear, norm))

    def _read_linear(
        self, name: WeightName, layer: int, output_shards: list[range], num_inputs: int
    ) -> Linear:
        return self._checkpoint.read_linear(name, layer, output_shards[self._rank], num_inputs)

    def _read_norm(self, name: WeightName | None, layer: int, width: int) -> Norm | None:
        if name is None:
            return None
        weight, bias = self._checkpoint.read_norm(name, layer, width)
        device = self._packer.device
        bias = None if bias is None else bias.to(device)
        return Norm(weight.to(device), bias, self._model.norm_eps, self._model.uses_layer_norm)

    def _deinterleave(self, heads: Linear) -> Linear:
        """Reorders an interleaved rotary's dimensions, so that back ends need only one pairing."""
        rotary, head_dim = self._model.rotary, self._model.head_dim
        if rotary is None or not rotary.interleaved:
            return heads
        evens, odds = range(0, rotary.rotary_dim, 2), range(1, rotary.rotary_dim, 2)
        within_head = torch.tensor([*evens, *odds, *range(rotary.rotary_dim, head_dim)])
        head_starts = torch.arange(0, len(heads.weight), head_dim)
        order = (head_starts[:, None] + within_head).flatten()
        return Linear(heads.weight[order], None if heads.bias is None else heads.bias[order])


def _concatenate(parts: list[Linear]) -> Linear:
    weight = torch.cat([part.weight for part in parts])
    if all(part.bias is None for part in parts):
        return Linear(weight)
    biases = [torch.zeros(len(part.weight)) if part.bias is None else part.bias for part in parts]
    return Linear(weight, torch.cat(biases))
