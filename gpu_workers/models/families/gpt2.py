"""GPT-2: learned positions, layer norm, and weights stored transposed."""

from math import sqrt

from gpu_workers.models.architecture import Architecture, AttentionConfig, LayerConfig, MLPConfig, NormConfig
from gpu_workers.models.config import Config
from gpu_workers.weights.reader import WeightName


def describe(config: Config) -> Architecture:
    # Attention is always summed in float32, and cross-attention runs only beside an encoder.
    config.ignore("n_ctx", "reorder_and_upcast_attn", "add_cross_attention")
    hidden, heads, eps = config["n_embd"], config["n_head"], config.get("layer_norm_epsilon", 1e-5)
    scale = 1 / sqrt(hidden // heads) if config.get("scale_attn_weights", True) else 1.0
    by_depth = config.get("scale_attn_by_inverse_layer_idx", False)
    mlp = MLPConfig(
        intermediate_size=config.get("n_inner") or 4 * hidden,
        activation=config.activation("activation_function", "gelu_new"),
        gate_proj=None,
        up_proj=WeightName("h.{}.mlp.c_fc", transposed=True),
        down_proj=WeightName("h.{}.mlp.c_proj", transposed=True),
    )

    def layer(index: int) -> LayerConfig:
        attention = AttentionConfig(
            num_heads=heads,
            num_kv_heads=heads,
            head_dim=hidden // heads,
            scale=scale / (index + 1) if by_depth else scale,
            rotary=None,
            q_proj=WeightName("h.{}.attn.c_attn", transposed=True),
            k_proj=WeightName("h.{}.attn.c_attn", transposed=True, offset=hidden),
            v_proj=WeightName("h.{}.attn.c_attn", transposed=True, offset=2 * hidden),
            o_proj=WeightName("h.{}.attn.c_proj", transposed=True),
        )
        norms = [NormConfig(name, eps, is_layer_norm=True) for name in ("h.{}.ln_1", "h.{}.ln_2")]
        return LayerConfig(attention, mlp, mixer_norm=norms[0], feed_forward_norm=norms[1])

    return Architecture(
        vocab_size=config["vocab_size"],
        max_model_len=config["n_positions"],
        hidden_size=hidden,
        layers=tuple(map(layer, range(config["n_layer"]))),
        final_norm=NormConfig("ln_f", eps, is_layer_norm=True),
        tie_word_embeddings=config.get("tie_word_embeddings", True),
        embed_tokens=WeightName("wte"),
        embed_positions=WeightName("wpe"),
    )
