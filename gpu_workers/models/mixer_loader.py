"""Loads each layer's mixer, and gathers what they keep for a sequence into the cache's spec."""

from functools import cache
from typing import NamedTuple

import torch

from gpu_workers import portable_math
from gpu_workers.distributed.shards import scale_shards, split_evenly
from gpu_workers.kv_cache.spec import KVCacheSpec, LayerCacheSpec
from gpu_workers.layers.attention import NormsOverAllHeads, SelfAttention
from gpu_workers.layers.decoder_layer import Mixer
from gpu_workers.layers.operations import (
    Activation,
    AttentionSpec,
    ConvSpec,
    DeltaRuleSpec,
    FusedLinear,
    Linear,
    Norm,
)
from gpu_workers.layers.recurrent import GatedDeltaNet, ShortConv
from gpu_workers.models.architecture import (
    AttentionConfig,
    GatedDeltaNetConfig,
    MixerConfig,
    NormConfig,
    ShortConvConfig,
)
from gpu_workers.models.shard_reader import ShardReader, concatenate, select_outputs
from gpu_workers.weights.reader import WeightName


class LoadedMixer(NamedTuple):
    mixer: Mixer
    # The columns of its output that each rank computes.
    shards: list[range]
    o_proj: WeightName


class MixerLoader:
    def __init__(self, max_model_len: int, device: torch.device) -> None:
        self._max_model_len = max_model_len
        # Layers share equal tables.
        self._position_table = cache(lambda source: source and source.table(max_model_len).to(device))
        self._cache_layers: list[LayerCacheSpec] = []
        self._cache_index_by_layer: dict[int, int] = {}
        self._widest_window = 0
        self._state_shapes: list[tuple[int, int]] = []

    @property
    def kv_cache_spec(self) -> KVCacheSpec:
        """Of the layers loaded so far."""
        return KVCacheSpec(tuple(self._cache_layers), self._widest_window, tuple(self._state_shapes))

    def load(self, reader: ShardReader, config: MixerConfig, norm: Norm | None) -> LoadedMixer:
        match config:
            case AttentionConfig():
                return self._attention(reader, config, norm)
            case GatedDeltaNetConfig():
                return self._gated_delta_net(reader, config, norm)
            case ShortConvConfig():
                return self._short_conv(reader, config, norm)

    def _attention(self, reader: ShardReader, config: AttentionConfig, norm: Norm | None) -> LoadedMixer:
        rank, head_dim, shares_kv = reader.rank, config.head_dim, config.kv_from_layer is not None
        kv_heads = split_evenly(config.num_kv_heads, reader.num_ranks)
        heads = scale_shards(kv_heads, config.num_heads // config.num_kv_heads)
        q_shards, kv_shards = scale_shards(heads, head_dim), scale_shards(kv_heads, head_dim)
        q_proj, gate_proj = _read_queries(reader, config, q_shards[rank])
        projections = [_deinterleave(q_proj, config)]
        if not shares_kv:
            projections.append(_deinterleave(reader.linear(config.k_proj, kv_shards[rank]), config))
            projections.append(reader.linear(config.v_proj, kv_shards[rank]))
        q_norm, k_norm, norms_over_all_heads = config.q_norm, None if shares_kv else config.k_norm, None
        if config.norms_span_heads and q_norm and k_norm:
            whole_norms = reader.norm(q_norm, q_shards[-1].stop), reader.norm(k_norm, kv_shards[-1].stop)
            norms_over_all_heads = NormsOverAllHeads(*whole_norms, q_shards, kv_shards, rank)
            q_norm = k_norm = None
        spec = AttentionSpec(
            cache_index=self._cache_index(reader, config, len(kv_heads[rank])),
            num_heads=len(heads[rank]),
            num_kv_heads=len(kv_heads[rank]),
            head_dim=head_dim,
            scale=config.scale,
            sliding_window=config.sliding_window,
            rotary_table=self._position_table(config.rotary),
            q_norm=reader.optional_norm(q_norm, head_dim),
            k_norm=reader.optional_norm(k_norm, head_dim),
            v_norm=reader.optional_norm(config.v_norm, head_dim),
            sinks=reader.tensor(config.sinks, config.num_heads)[heads[rank]] if config.sinks else None,
            query_scales=self._position_table(config.query_scaling),
            shares_kv=shares_kv,
        )
        attention = SelfAttention(
            qkv_proj=reader.pack(concatenate(projections), norm),
            spec=spec,
            norms_over_all_heads=norms_over_all_heads,
            gate_proj=gate_proj and reader.pack(gate_proj, norm),
        )
        return LoadedMixer(attention, q_shards, config.o_proj)

    def _cache_index(self, reader: ShardReader, config: AttentionConfig, num_kv_heads: int) -> int:
        if config.kv_from_layer is not None:
            return self._cache_index_by_layer[config.kv_from_layer]
        in_window_blocks = 0 < config.sliding_window < self._max_model_len
        if in_window_blocks:
            self._widest_window = max(self._widest_window, config.sliding_window)
        self._cache_index_by_layer[reader.layer_index] = len(self._cache_layers)
        self._cache_layers.append(LayerCacheSpec(num_kv_heads, config.head_dim, in_window_blocks))
        return len(self._cache_layers) - 1

    def _gated_delta_net(
        self, reader: ShardReader, config: GatedDeltaNetConfig, norm: Norm | None
    ) -> LoadedMixer:
        prefix, rank = config.prefix, reader.rank
        key_heads = split_evenly(config.num_key_heads, reader.num_ranks)
        value_heads = scale_shards(key_heads, config.num_value_heads // config.num_key_heads)
        value_shards, own_heads = scale_shards(value_heads, config.value_dim), value_heads[rank]
        key_columns, key_width = (
            scale_shards(key_heads, config.key_dim)[rank],
            config.num_key_heads * config.key_dim,
        )
        qkv_columns = [
            key_columns,
            _shifted(key_columns, key_width),
            _shifted(value_shards[rank], 2 * key_width),
        ]
        projections = [reader.linear(WeightName(f"{prefix}.in_proj_qkv"), columns) for columns in qkv_columns]
        projections.append(reader.linear(WeightName(f"{prefix}.in_proj_z"), value_shards[rank]))
        projections += [reader.linear(WeightName(f"{prefix}.in_proj_{gate}"), own_heads) for gate in "ba"]
        conv_shape = 2 * key_width + value_shards[-1].stop, config.conv_kernel_size
        conv_columns = [column for columns in qkv_columns for column in columns]
        delta_rule = DeltaRuleSpec(
            state_index=self._add_state(len(own_heads) * config.key_dim, config.value_dim),
            num_key_heads=len(key_heads[rank]),
            num_value_heads=len(own_heads),
            key_dim=config.key_dim,
            value_dim=config.value_dim,
            decay_rates=_decay_rates(reader, config)[own_heads],
            dt_bias=reader.tensor(f"{prefix}.dt_bias", config.num_value_heads)[own_heads],
        )
        mixer = GatedDeltaNet(
            in_proj=reader.pack(concatenate(projections), norm),
            conv=self._conv(reader, f"{prefix}.conv1d", conv_shape, conv_columns, config.conv_activation),
            delta_rule=delta_rule,
            output_norm=reader.norm(NormConfig(f"{prefix}.norm", config.norm_eps), config.value_dim),
        )
        return LoadedMixer(mixer, value_shards, WeightName(f"{prefix}.out_proj"))

    def _short_conv(self, reader: ShardReader, config: ShortConvConfig, norm: Norm | None) -> LoadedMixer:
        width = reader.hidden_size
        shards = reader.split_columns(width)
        columns, in_proj = shards[reader.rank], WeightName(f"{config.prefix}.in_proj")
        b_proj, c_proj, x_proj = (
            reader.linear(in_proj, _shifted(columns, part * width)) for part in range(3)
        )
        mixer = ShortConv(
            bx_proj=reader.packer.pack(FusedLinear(b_proj, norm, up_proj=x_proj)),
            c_proj=reader.pack(c_proj, norm),
            conv=self._conv(
                reader, f"{config.prefix}.conv", (width, config.kernel_size), list(columns), "none"
            ),
        )
        return LoadedMixer(mixer, shards, WeightName(f"{config.prefix}.out_proj"))

    def _conv(
        self,
        reader: ShardReader,
        name: str,
        shape: tuple[int, int],
        columns: list[int],
        activation: Activation,
    ) -> ConvSpec:
        """`shape` is the columns and the taps of all ranks."""
        width, num_taps = shape
        return ConvSpec(
            state_index=self._add_state(num_taps - 1, len(columns)),
            weight=reader.tensor(f"{name}.weight", width, 1, num_taps)[columns, 0].T.contiguous(),
            bias=reader.tensor(f"{name}.bias", width)[columns] if reader.has(f"{name}.bias") else None,
            activation=activation,
        )

    def _add_state(self, num_rows: int, num_columns: int) -> int:
        self._state_shapes.append((num_rows, num_columns))
        return len(self._state_shapes) - 1


def _shifted(columns: range, offset: int) -> range:
    return range(columns.start + offset, columns.stop + offset)


def _decay_rates(reader: ShardReader, config: GatedDeltaNetConfig) -> torch.Tensor:
    """A GGUF file has the rates themselves, and other checkpoints their logarithms."""
    if reader.has(f"{config.prefix}.decay_rates"):
        return reader.tensor(f"{config.prefix}.decay_rates", config.num_value_heads)
    logarithms = reader.tensor(f"{config.prefix}.A_log", config.num_value_heads)
    return logarithms.new_tensor([portable_math.exp(value) for value in logarithms.tolist()])


def _read_queries(
    reader: ShardReader, config: AttentionConfig, columns: range
) -> tuple[Linear, Linear | None]:
    """And the gates of their heads' outputs."""
    if not config.has_output_gate:
        return reader.linear(config.q_proj, columns), None
    both = reader.linear(config.q_proj, range(2 * columns.start, 2 * columns.stop))
    is_gate = torch.arange(len(both.weight)) // config.head_dim % 2 == 1
    return select_outputs(both, ~is_gate), select_outputs(both, is_gate)


def _deinterleave(heads: Linear, config: AttentionConfig) -> Linear:
    """Reorders an interleaved rotary's dimensions, so that back ends need only one pairing."""
    rotary, head_dim = config.rotary, config.head_dim
    if rotary is None or not rotary.interleaved:
        return heads
    evens, odds = range(0, rotary.rotary_dim, 2), range(1, rotary.rotary_dim, 2)
    within_head = torch.tensor([*evens, *odds, *range(rotary.rotary_dim, head_dim)])
    head_starts = torch.arange(0, len(heads.weight), head_dim)
    return select_outputs(heads, (head_starts[:, None] + within_head).flatten())
