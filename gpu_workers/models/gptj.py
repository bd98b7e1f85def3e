"""GPT-J: attention and the MLP side by side, with interleaved rotary on part of each head."""

from gpu_workers.layers.rotary import RotaryEmbedding
from gpu_workers.models.architecture import Architecture, Config, WeightNames, activation_named
from gpu_workers.weights.checkpoint import WeightName

WEIGHT_NAMES = WeightNames(
    embed_tokens=WeightName("wte"),
    input_layernorm=WeightName("h.{}.ln_1"),
    q_proj=WeightName("h.{}.attn.q_proj"),
    k_proj=WeightName("h.{}.attn.k_proj"),
    v_proj=WeightName("h.{}.attn.v_proj"),
    o_proj=WeightName("h.{}.attn.out_proj"),
    post_attention_layernorm=None,
    gate_proj=None,
    up_proj=WeightName("h.{}.mlp.fc_in"),
    down_proj=WeightName("h.{}.mlp.fc_out"),
    final_norm=WeightName("ln_f"),
)


def describe(config: Config) -> Architecture:
    hidden, heads, layers = config["n_embd"], config["n_head"], config["n_layer"]
    head_dim = hidden // heads
    return Architecture(
        weight_names=WEIGHT_NAMES,
        vocab_size=config["vocab_size"],
        max_model_len=config["n_positions"],
        hidden_size=hidden,
        intermediate_size=config.get("n_inner") or 4 * hidden,
        num_heads=heads,
        num_kv_heads=heads,
        head_dim=head_dim,
        sliding_windows=(0,) * layers,
        attention_scales=(head_dim**-0.5,) * layers,
        activation=activation_named(config.get("activation_function", "gelu_new")),
        norm_eps=config.get("layer_norm_epsilon", 1e-5),
        uses_layer_norm=True,
        rotary=RotaryEmbedding(
            config.get("rotary_dim", 64) or head_dim, {"rope_theta": 10000.0}, interleaved=True
        ),
        tie_word_embeddings=config.get("tie_word_embeddings", False),
    )
