"""GPT-J: attention and the MLP side by side, with interleaved rotary on part of each head."""

from math import sqrt

from gpu_workers.layers.rotary import RotaryEmbedding
from gpu_workers.models.architecture import Architecture, AttentionConfig, LayerConfig, MLPConfig, NormConfig
from gpu_workers.models.config import Config
from gpu_workers.weights.reader import WeightName


def describe(config: Config) -> Architecture:
    config.ignore("n_ctx", "rotary", "scale_attn_weights")
    hidden, heads, eps = config["n_embd"], config["n_head"], config.get("layer_norm_epsilon", 1e-5)
    head_dim = hidden // heads
    attention = AttentionConfig(
        num_heads=heads,
        num_kv_heads=heads,
        head_dim=head_dim,
        scale=1 / sqrt(head_dim),
        rotary=RotaryEmbedding(config.get("rotary_dim", 64) or head_dim, 10000.0, interleaved=True),
        q_proj=WeightName("h.{}.attn.q_proj"),
        k_proj=WeightName("h.{}.attn.k_proj"),
        v_proj=WeightName("h.{}.attn.v_proj"),
        o_proj=WeightName("h.{}.attn.out_proj"),
    )
    mlp = MLPConfig(
        intermediate_size=config.get("n_inner") or 4 * hidden,
        activation=config.activation("activation_function", "gelu_new"),
        gate_proj=None,
        up_proj=WeightName("h.{}.mlp.fc_in"),
        down_proj=WeightName("h.{}.mlp.fc_out"),
    )
    norm = NormConfig("h.{}.ln_1", eps, is_layer_norm=True)
    layer = LayerConfig(attention, mlp, mixer_norm=norm, feed_forward_norm=norm, parallel_residual=True)
    return Architecture(
        vocab_size=config["vocab_size"],
        max_model_len=config["n_positions"],
        hidden_size=hidden,
        layers=(layer,) * config["n_layer"],
        final_norm=NormConfig("ln_f", eps, is_layer_norm=True),
        tie_word_embeddings=config.get("tie_word_embeddings", False),
        embed_tokens=WeightName("wte"),
    )
