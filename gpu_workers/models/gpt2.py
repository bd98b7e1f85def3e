"""GPT-2: learned positions, layer norm, and weights stored transposed."""

from gpu_workers.models.architecture import Architecture, Config, WeightNames, activation_named
from gpu_workers.weights.checkpoint import WeightName


def describe(config: Config) -> Architecture:
    hidden, heads, layers = config["n_embd"], config["n_head"], config["n_layer"]
    scale = (hidden // heads) ** -0.5 if config.get("scale_attn_weights", True) else 1.0
    by_depth = config.get("scale_attn_by_inverse_layer_idx", False)
    return Architecture(
        weight_names=WeightNames(
            embed_tokens=WeightName("wte"),
            embed_positions=WeightName("wpe"),
            input_layernorm=WeightName("h.{}.ln_1"),
            q_proj=WeightName("h.{}.attn.c_attn", transposed=True),
            k_proj=WeightName("h.{}.attn.c_attn", transposed=True, offset=hidden),
            v_proj=WeightName("h.{}.attn.c_attn", transposed=True, offset=2 * hidden),
            o_proj=WeightName("h.{}.attn.c_proj", transposed=True),
            post_attention_layernorm=WeightName("h.{}.ln_2"),
            gate_proj=None,
            up_proj=WeightName("h.{}.mlp.c_fc", transposed=True),
            down_proj=WeightName("h.{}.mlp.c_proj", transposed=True),
            final_norm=WeightName("ln_f"),
        ),
        vocab_size=config["vocab_size"],
        max_model_len=config["n_positions"],
        hidden_size=hidden,
        intermediate_size=config.get("n_inner") or 4 * hidden,
        num_heads=heads,
        num_kv_heads=heads,
        head_dim=hidden // heads,
        sliding_windows=(0,) * layers,
        attention_scales=tuple(scale / (layer + 1) if by_depth else scale for layer in range(layers)),
        activation=activation_named(config.get("activation_function", "gelu_new")),
        norm_eps=config.get("layer_norm_epsilon", 1e-5),
        uses_layer_norm=True,
        rotary=None,
        tie_word_embeddings=config.get("tie_word_embeddings", True),
    )
