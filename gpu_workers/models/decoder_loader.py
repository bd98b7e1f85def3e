"""Reads one rank's shard of a checkpoint into a decoder."""

from collections.abc import Callable
from dataclasses import replace

from gpu_workers.layers.decoder_layer import DecoderLayer
from gpu_workers.layers.embedding import Embedding, LMHead
from gpu_workers.layers.operations import FusedLinear, PackedLinear, WeightPacker
from gpu_workers.layers.per_layer_input import PerLayerEmbedding, PerLayerInput
from gpu_workers.layers.weight import are_equal
from gpu_workers.models.architecture import Architecture, LayerConfig, NormConfig, PerLayerInputConfig
from gpu_workers.models.decoder import Decoder
from gpu_workers.models.feed_forward_loader import load_feed_forward
from gpu_workers.models.lora_targets import lora_targets
from gpu_workers.models.mixer_loader import MixerLoader
from gpu_workers.models.shard_reader import ShardReader, rounding_error
from gpu_workers.weights.reader import WeightName, WeightReader


class DecoderLoader:
    def __init__(
        self, model: Architecture, checkpoint: WeightReader, packer: WeightPacker, rank: int, num_ranks: int
    ) -> None:
        self._model = model
        self._reader = ShardReader(
            checkpoint, packer, rank, num_ranks, model.hidden_size, lora_targets(model)
        )
        self._mixers = MixerLoader(model.max_model_len, packer.device)

    def load(self, on_layer_loaded: Callable[[int, int], None] | None = None) -> Decoder:
        model, reader = self._model, self._reader
        # The largest tensors first, while there is the most room to hold one twice.
        per_layer_embedding = (
            self._per_layer_embedding(model.per_layer_input) if model.per_layer_input else None
        )
        embedding, lm_head = self._embedding_and_head()
        layers = []
        for index, config in enumerate(model.layers):
            layers.append(self._layer(reader.for_layer(index), config))
            if on_layer_loaded:
                on_layer_loaded(len(layers), len(model.layers))
        return Decoder(
            embedding=embedding,
            per_layer_embedding=per_layer_embedding,
            layers=layers,
            lm_head=lm_head,
            kv_cache_spec=self._mixers.kv_cache_spec,
            hidden_shards=reader.split_columns(model.hidden_size),
            rank=reader.rank,
            lora_targets=reader.lora_targets,
        )

    def _embedding_and_head(self) -> tuple[Embedding, LMHead]:
        model, reader = self._model, self._reader
        vocab_shards = reader.split_columns(model.vocab_size)
        token_shard = vocab_shards[reader.rank]
        has_table, has_head = (
            reader.has(f"{name.pattern}.weight") for name in (model.embed_tokens, model.lm_head)
        )
        # Either of two tied weights may be the one that was saved.
        table_is_head = model.tie_word_embeddings and has_head and not has_table
        table = head = reader.linear(model.lm_head if table_is_head else model.embed_tokens, token_shard)
        # As in Transformers, a stored head that differs from the embedding wins over the config.
        if not model.tie_word_embeddings or (has_head and has_table):
            head = reader.linear(model.lm_head, token_shard)
        is_tied = head is table or (model.tie_word_embeddings and are_equal(head.weight, table.weight))
        # An adapter changes the two apart, even if they are tied.
        head = replace(head, origin=reader.origin(model.lm_head, token_shard))
        final_norm = reader.norm(model.final_norm)
        lm_head = self._lm_head(FusedLinear(head, final_norm, scale=model.logits_scale, is_vocabulary=True))
        positions, position_shard = self._position_embedding()
        embedding = Embedding(
            tokens=lm_head.weight if is_tied else reader.pack_table(table),
            positions=positions,
            token_shard=token_shard,
            position_shard=position_shard,
            hidden_size=model.hidden_size,
            num_ranks=reader.num_ranks,
            scale=model.embedding_scale,
            module=model.embed_tokens.pattern,
        )
        return embedding, lm_head

    def _position_embedding(self) -> tuple[PackedLinear | None, range]:
        reader, name = self._reader, self._model.embed_positions
        shard = reader.split_columns(self._model.max_model_len)[reader.rank]
        return name and reader.pack_table(reader.linear(name, shard)), shard

    def _lm_head(self, head: FusedLinear) -> LMHead:
        model, packer = self._model, self._reader.packer
        # Final activations have huge outliers: without this, gpt2's logprobs are off by 0.8.
        error = rounding_error(head, packer.dtype)
        vocab_shards = self._reader.split_columns(model.vocab_size)
        return LMHead(packer.pack(head), error and packer.pack(error), vocab_shards, model.logits_softcap)

    def _layer(self, reader: ShardReader, config: LayerConfig) -> DecoderLayer:
        scale, per_layer_input = config.residual_scale, self._model.per_layer_input
        mixer, shards, o_proj = self._mixers.load(
            reader, config.mixer, reader.optional_norm(config.mixer_norm)
        )
        return DecoderLayer(
            mixer=mixer,
            mixer_shards=shards,
            o_proj=reader.packer.pack(reader.output_linear(o_proj, shards[-1].stop, scale)),
            feed_forward=load_feed_forward(
                reader, config.feed_forward, reader.optional_norm(config.feed_forward_norm), scale
            ),
            post_mixer_norm=reader.optional_norm(config.post_mixer_norm),
            post_feed_forward_norm=reader.optional_norm(config.post_feed_forward_norm),
            parallel_residual=config.parallel_residual,
            per_layer_input=_per_layer_input(reader, per_layer_input) if per_layer_input else None,
            output_scale=reader.tensor(config.output_scale, 1).item() if config.output_scale else 1.0,
        )

    def _per_layer_embedding(self, config: PerLayerInputConfig) -> PerLayerEmbedding:
        reader, width = self._reader, len(self._model.layers) * config.size
        token_shard, shards = (
            reader.split_columns(config.vocab_size)[reader.rank],
            reader.split_columns(width),
        )
        embedding = Embedding(
            tokens=reader.pack_table(reader.linear(WeightName("embed_tokens_per_layer"), token_shard, width)),
            positions=None,
            token_shard=token_shard,
            position_shard=range(0),
            hidden_size=width,
            num_ranks=reader.num_ranks,
            scale=config.size**0.5,
            module="embed_tokens_per_layer",
        )
        projection = reader.linear(WeightName("per_layer_model_projection"), shards[reader.rank])
        return PerLayerEmbedding(
            embedding=embedding,
            projection=reader.packer.pack(FusedLinear(projection, scale=reader.hidden_size**-0.5)),
            projection_shards=shards,
            projection_norm=reader.norm(
                NormConfig("per_layer_projection_norm", config.norm_eps), config.size
            ),
        )


def _per_layer_input(reader: ShardReader, config: PerLayerInputConfig) -> PerLayerInput:
    start = reader.layer_index * config.size
    gate_proj = reader.linear(WeightName("layers.{}.per_layer_input_gate"), range(config.size))
    return PerLayerInput(
        columns=range(start, start + config.size),
        gate_proj=reader.packer.pack(FusedLinear(gate_proj, activation=config.activation)),
        projection=reader.packer.pack(
            reader.output_linear(WeightName("layers.{}.per_layer_projection"), config.size)
        ),
        post_norm=reader.norm(NormConfig("layers.{}.post_per_layer_input_norm", config.norm_eps)),
    )
