"""Gemma 3: norms before and after each half, a window in five layers of six, and scaled embeddings."""

from dataclasses import replace
from math import sqrt

from gpu_workers.models.architecture import (
    Architecture,
    AttentionConfig,
    FeedForwardConfig,
    LayerConfig,
    MLPConfig,
)
from gpu_workers.models.config import Config
from gpu_workers.models.families import llama
from gpu_workers.models.rope_config import read_rotary_by_layer_type

# Published configs leave out whatever equals these.
DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}


def describe(config: Config) -> Architecture:
    config.set_defaults(vocab_size=262208, num_hidden_layers=26, zero_centred=True, **DEFAULTS)
    config.require("attn_logit_softcapping")
    pattern = config.get("sliding_window_pattern", 6)
    thetas = {True: config.get("rope_local_base_freq", 1e4), False: config.get("rope_theta", 1e6)}
    window, scale = config.get("sliding_window", 4096), 1 / sqrt(config.get("query_pre_attn_scalar", 256))
    layers = []
    for slides in config.sliding_layers(
        (index + 1) % pattern != 0 for index in range(config["num_hidden_layers"])
    ):
        rotary = read_rotary_by_layer_type(config, slides, config["head_dim"], thetas[slides])
        attention = llama.attention(config, window if slides else 0, qk_norm=True, rotary=rotary)
        layers.append(layer(config, replace(attention, scale=scale), mlp(config)))
    return model(config, layers)


def model(config: Config, layers: list[LayerConfig]) -> Architecture:
    # With "vision", only an image's tokens see later ones.
    if config.get("use_bidirectional_attention") not in (None, False, "vision"):
        raise config.invalid("use_bidirectional_attention", "makes it an encoder, which cannot generate text")
    return replace(
        llama.model(config, layers),
        embedding_scale=sqrt(config["hidden_size"]),
        logits_softcap=config.get("final_logit_softcapping"),
    )


def layer(config: Config, attention: AttentionConfig, feed_forward: FeedForwardConfig) -> LayerConfig:
    return LayerConfig(
        mixer=attention,
        feed_forward=feed_forward,
        mixer_norm=llama.norm(config, "layers.{}.input_layernorm"),
        feed_forward_norm=llama.norm(config, "layers.{}.pre_feedforward_layernorm"),
        post_mixer_norm=llama.norm(config, "layers.{}.post_attention_layernorm"),
        post_feed_forward_norm=llama.norm(config, "layers.{}.post_feedforward_layernorm"),
    )


def mlp(config: Config) -> MLPConfig:
    return MLPConfig(config["intermediate_size"], config.activation("hidden_activation", "gelu_pytorch_tanh"))
