"""Llama 1 to 3, and models with the same layout such as SmolLM2."""

from gpu_workers.models.architecture import Architecture, Config, Layout, Stored, activation_named
from gpu_workers.models.rotary import Rotary

LAYOUT = Layout(
    embedding=Stored("embed_tokens"),
    attention_norm=Stored("layers.{}.input_layernorm"),
    query=Stored("layers.{}.self_attn.q_proj"),
    key=Stored("layers.{}.self_attn.k_proj"),
    value=Stored("layers.{}.self_attn.v_proj"),
    attention_output=Stored("layers.{}.self_attn.o_proj"),
    mlp_norm=Stored("layers.{}.post_attention_layernorm"),
    activated=Stored("layers.{}.mlp.gate_proj"),
    multiplier=Stored("layers.{}.mlp.up_proj"),
    mlp_output=Stored("layers.{}.mlp.down_proj"),
    final_norm=Stored("norm"),
)


def describe(config: Config) -> Architecture:
    heads, layers = config["num_attention_heads"], config["num_hidden_layers"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    return Architecture(
        layout=LAYOUT,
        vocabulary=config["vocab_size"],
        context=config.get("max_position_embeddings", 2048),
        hidden_size=config["hidden_size"],
        mlp_size=config["intermediate_size"],
        query_heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_size=head_size,
        windows=(0,) * layers,
        scales=(head_size**-0.5,) * layers,
        activation=activation_named(config.get("hidden_act", "silu")),
        norm_epsilon=config.get("rms_norm_eps", 1e-6),
        centred_norm=False,
        rotary=Rotary.from_config(config, head_size),
        tied=config.get("tie_word_embeddings", False),
    )
