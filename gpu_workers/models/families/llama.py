"""Llama 1 to 3, and models with the same layout such as SmolLM2. Most other families start from its parts."""

from collections.abc import Iterable
from math import sqrt

from gpu_workers.layers.rotary import RotaryEmbedding
from gpu_workers.models.architecture import (
    Architecture,
    AttentionConfig,
    FeedForwardConfig,
    LayerConfig,
    MixerConfig,
    MLPConfig,
    NormConfig,
)
from gpu_workers.models.config import Config
from gpu_workers.models.rope_config import read_rotary


def describe(config: Config) -> Architecture:
    config.set_defaults(max_position_embeddings=2048)
    return model(config, [layer(config, attention(config))] * config["num_hidden_layers"])


def model(config: Config, layers: Iterable[LayerConfig]) -> Architecture:
    return Architecture(
        vocab_size=config["vocab_size"],
        max_model_len=config["max_position_embeddings"],
        hidden_size=config["hidden_size"],
        layers=tuple(layers),
        final_norm=norm(config, "norm"),
        tie_word_embeddings=config.get("tie_word_embeddings", False),
    )


def layer(config: Config, mixer: MixerConfig, feed_forward: FeedForwardConfig | None = None) -> LayerConfig:
    return LayerConfig(
        mixer=mixer,
        feed_forward=feed_forward or mlp(config),
        mixer_norm=norm(config, "layers.{}.input_layernorm"),
        feed_forward_norm=norm(config, "layers.{}.post_attention_layernorm"),
    )


def attention(
    config: Config,
    sliding_window: int | None = 0,
    qk_norm: bool = False,
    rotary: RotaryEmbedding | None = None,
) -> AttentionConfig:
    num_heads = config["num_attention_heads"]
    num_kv_heads = config.get("num_key_value_heads") or num_heads
    if num_heads % num_kv_heads:
        raise config.invalid("num_key_value_heads", "must divide `num_attention_heads`")
    return AttentionConfig(
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim(config),
        scale=1 / sqrt(head_dim(config)),
        rotary=rotary or read_rotary(config, head_dim(config)),
        sliding_window=sliding_window or 0,
        q_norm=norm(config, "layers.{}.self_attn.q_norm") if qk_norm else None,
        k_norm=norm(config, "layers.{}.self_attn.k_norm") if qk_norm else None,
    )


def head_dim(config: Config) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def mlp(config: Config) -> MLPConfig:
    return MLPConfig(config["intermediate_size"], config.activation("hidden_act", "silu"))


def norm(config: Config, name: str | None) -> NormConfig:
    """A family whose norms are zero-centred says so with a default, since no config has such a key."""
    return NormConfig(
        name, config.get("rms_norm_eps", 1e-6), is_zero_centred=config.has_default("zero_centred")
    )
