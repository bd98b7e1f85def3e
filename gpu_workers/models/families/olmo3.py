"""Olmo 3: norms after each half and none before, queries and keys normalised across heads, and windows."""

from dataclasses import replace

from gpu_workers.models.architecture import Architecture, LayerConfig
from gpu_workers.models.config import Config
from gpu_workers.models.families import llama
from gpu_workers.models.rope_config import read_rotary_by_layer_type


def describe(config: Config) -> Architecture:
    config.set_defaults(max_position_embeddings=2048, rms_norm_eps=1e-5)
    sliding = config.sliding_layers(index % 4 != 3 for index in range(config["num_hidden_layers"]))
    return llama.model(config, [_layer(config, slides) for slides in sliding])


def _layer(config: Config, slides: bool) -> LayerConfig:
    rotary = read_rotary_by_layer_type(config, slides, llama.head_dim(config), config.get("rope_theta", 5e5))
    window = config.get("sliding_window", 4096)
    attention = llama.attention(config, window if slides else 0, qk_norm=True, rotary=rotary)
    return LayerConfig(
        mixer=replace(attention, norms_span_heads=True),
        feed_forward=llama.mlp(config),
        mixer_norm=None,
        feed_forward_norm=None,
        post_mixer_norm=llama.norm(config, "layers.{}.post_attention_layernorm"),
        post_feed_forward_norm=llama.norm(config, "layers.{}.post_feedforward_layernorm"),
    )
