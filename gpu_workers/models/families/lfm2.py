"""LFM2: short gated convolutions in most layers, and attention in the rest."""

from dataclasses import replace

from gpu_workers.models.architecture import Architecture, LayerConfig, MLPConfig, NormConfig, ShortConvConfig
from gpu_workers.models.config import Config
from gpu_workers.models.families import llama
from gpu_workers.weights.reader import WeightName

# Published configs repeat other keys under these names, or say how the weights were first drawn.
_REPEATED_KEYS = ("block_dim", "block_norm_eps", "conv_dim", "conv_dim_out", "num_heads", "theta")
_TRAINING_KEYS = (
    "block_mlp_init_scale",
    "block_out_init_scale",
    "block_use_xavier_init",
    "conv_use_xavier_init",
)


def describe(config: Config) -> Architecture:
    config.set_defaults(num_key_value_heads=8, max_position_embeddings=128000, rope_theta=1e6)
    config.ignore("conv_bias", *_REPEATED_KEYS, *_TRAINING_KEYS)
    config.require("block_use_swiglu", True)
    config.require("use_pos_enc", True)
    eps, indices = config.get("norm_eps", 1e-5), range(config["num_hidden_layers"])
    attention = replace(
        llama.attention(config),
        o_proj=WeightName("layers.{}.self_attn.out_proj"),
        q_norm=NormConfig("layers.{}.self_attn.q_layernorm", eps),
        k_norm=NormConfig("layers.{}.self_attn.k_layernorm", eps),
    )
    conv = ShortConvConfig("layers.{}.conv", config.get("conv_L_cache", 3))
    names = [WeightName(f"layers.{{}}.feed_forward.{part}") for part in ("w1", "w3", "w2")]
    mlp = MLPConfig(_intermediate_size(config), "silu", *names)
    norms = NormConfig("layers.{}.operator_norm", eps), NormConfig("layers.{}.ffn_norm", eps)
    attention_layers = config.get("full_attn_idxs")
    usual = [
        "full_attention" if attention_layers is None or index in attention_layers else "conv"
        for index in indices
    ]
    mixers = [
        conv if kind == "conv" else attention
        for kind in config.layer_types(usual, ("conv", "full_attention"))
    ]
    return replace(
        llama.model(config, [LayerConfig(mixer, mlp, *norms) for mixer in mixers]),
        final_norm=NormConfig("embedding_norm", eps),
        tie_word_embeddings=config.get("tie_embedding", config.get("tie_word_embeddings", True)),
    )


def _intermediate_size(config: Config) -> int:
    size: int = config.get("block_ff_dim", config.get("intermediate_size", 12288))
    multiplier, unit = config.get("block_ffn_dim_multiplier", 1.0), config.get("block_multiple_of", 256)
    if not config.get("block_auto_adjust_ff_dim", True):
        return size
    size = 2 * size // 3
    return size if multiplier is None else int(-(-int(multiplier * size) // unit) * unit)
