"""GPT-J: attention and the MLP side by side, with interleaved rotary on part of each head."""

from gpu_workers.models.architecture import Architecture, Config, Layout, Stored, activation_named
from gpu_workers.models.rotary import Rotary

LAYOUT = Layout(
    embedding=Stored("wte"),
    attention_norm=Stored("h.{}.ln_1"),
    query=Stored("h.{}.attn.q_proj"),
    key=Stored("h.{}.attn.k_proj"),
    value=Stored("h.{}.attn.v_proj"),
    attention_output=Stored("h.{}.attn.out_proj"),
    mlp_norm=None,
    activated=Stored("h.{}.mlp.fc_in"),
    multiplier=None,
    mlp_output=Stored("h.{}.mlp.fc_out"),
    final_norm=Stored("ln_f"),
)


def describe(config: Config) -> Architecture:
    hidden, heads, layers = config["n_embd"], config["n_head"], config["n_layer"]
    head_size = hidden // heads
    return Architecture(
        layout=LAYOUT,
        vocabulary=config["vocab_size"],
        context=config["n_positions"],
        hidden_size=hidden,
        mlp_size=config.get("n_inner") or 4 * hidden,
        query_heads=heads,
        kv_heads=heads,
        head_size=head_size,
        windows=(0,) * layers,
        scales=(head_size**-0.5,) * layers,
        activation=activation_named(config.get("activation_function", "gelu_new")),
        norm_epsilon=config.get("layer_norm_epsilon", 1e-5),
        centred_norm=True,
        rotary=Rotary(config.get("rotary_dim", 64) or head_size, {"rope_theta": 10000.0}, interleaved=True),
        tied=config.get("tie_word_embeddings", False),
    )
