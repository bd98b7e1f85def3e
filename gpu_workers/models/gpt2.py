"""GPT-2: learned positions, layer norm, and weights stored transposed."""

from gpu_workers.models.architecture import Architecture, Config, Layout, Stored, activation_named


def describe(config: Config) -> Architecture:
    hidden, heads, layers = config["n_embd"], config["n_head"], config["n_layer"]
    scale = (hidden // heads) ** -0.5 if config.get("scale_attn_weights", True) else 1.0
    by_depth = config.get("scale_attn_by_inverse_layer_idx", False)
    return Architecture(
        layout=Layout(
            embedding=Stored("wte"),
            positions=Stored("wpe"),
            attention_norm=Stored("h.{}.ln_1"),
            query=Stored("h.{}.attn.c_attn", transposed=True),
            key=Stored("h.{}.attn.c_attn", transposed=True, offset=hidden),
            value=Stored("h.{}.attn.c_attn", transposed=True, offset=2 * hidden),
            attention_output=Stored("h.{}.attn.c_proj", transposed=True),
            mlp_norm=Stored("h.{}.ln_2"),
            activated=Stored("h.{}.mlp.c_fc", transposed=True),
            multiplier=None,
            mlp_output=Stored("h.{}.mlp.c_proj", transposed=True),
            final_norm=Stored("ln_f"),
        ),
        vocabulary=config["vocab_size"],
        context=config["n_positions"],
        hidden_size=hidden,
        mlp_size=config.get("n_inner") or 4 * hidden,
        query_heads=heads,
        kv_heads=heads,
        head_size=hidden // heads,
        windows=(0,) * layers,
        scales=tuple(scale / (layer + 1) if by_depth else scale for layer in range(layers)),
        activation=activation_named(config.get("activation_function", "gelu_new")),
        norm_epsilon=config.get("layer_norm_epsilon", 1e-5),
        centred_norm=True,
        rotary=None,
        tied=config.get("tie_word_embeddings", True),
    )
