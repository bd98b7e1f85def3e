"""Llama 1 to 3, and models with the same layout such as SmolLM2."""

from gpu_workers.models.architecture import (
    Architecture,
    Config,
    WeightNames,
    activation_named,
    rotary_from_config,
)
from gpu_workers.weights.checkpoint import WeightName

WEIGHT_NAMES = WeightNames(
    embed_tokens=WeightName("embed_tokens"),
    input_layernorm=WeightName("layers.{}.input_layernorm"),
    q_proj=WeightName("layers.{}.self_attn.q_proj"),
    k_proj=WeightName("layers.{}.self_attn.k_proj"),
    v_proj=WeightName("layers.{}.self_attn.v_proj"),
    o_proj=WeightName("layers.{}.self_attn.o_proj"),
    post_attention_layernorm=WeightName("layers.{}.post_attention_layernorm"),
    gate_proj=WeightName("layers.{}.mlp.gate_proj"),
    up_proj=WeightName("layers.{}.mlp.up_proj"),
    down_proj=WeightName("layers.{}.mlp.down_proj"),
    final_norm=WeightName("norm"),
)


def describe(config: Config) -> Architecture:
    heads, layers = config["num_attention_heads"], config["num_hidden_layers"]
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    return Architecture(
        weight_names=WEIGHT_NAMES,
        vocab_size=config["vocab_size"],
        max_model_len=config.get("max_position_embeddings", 2048),
        hidden_size=config["hidden_size"],
        intermediate_size=config["intermediate_size"],
        num_heads=heads,
        num_kv_heads=config.get("num_key_value_heads") or heads,
        head_dim=head_dim,
        sliding_windows=(0,) * layers,
        attention_scales=(head_dim**-0.5,) * layers,
        activation=activation_named(config.get("hidden_act", "silu")),
        norm_eps=config.get("rms_norm_eps", 1e-6),
        uses_layer_norm=False,
        rotary=rotary_from_config(config, head_dim),
        tie_word_embeddings=config.get("tie_word_embeddings", False),
    )
