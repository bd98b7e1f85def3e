"""Mistral: Llama with a sliding window. Ministral 3 scales queries by position, and Mixtral has experts."""

from dataclasses import replace

from gpu_workers.layers.rotary import QueryScaling
from gpu_workers.models.architecture import Architecture, ExpertsConfig, RouterConfig
from gpu_workers.models.config import Config
from gpu_workers.models.families import llama
from gpu_workers.models.rope_config import rope_section

_MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}
_MIXTRAL_RENAMES = {
    ".block_sparse_moe.": ".mlp.",
    ".w1.": ".gate_proj.",
    ".w3.": ".up_proj.",
    ".w2.": ".down_proj.",
}


def describe(config: Config) -> Architecture:
    config.set_defaults(num_key_value_heads=8, max_position_embeddings=131072, sliding_window=4096)
    window = config.get("sliding_window")
    sliding = config.sliding_layers([True] * config["num_hidden_layers"])
    mixers = [llama.attention(config, window if slides else 0) for slides in sliding]
    return llama.model(config, [llama.layer(config, mixer) for mixer in mixers])


def describe_ministral3(config: Config) -> Architecture:
    config.set_defaults(num_key_value_heads=8, head_dim=128, max_position_embeddings=262144)
    config.set_defaults(rms_norm_eps=1e-5, rope_parameters=_MINISTRAL3_ROPE)
    rope = rope_section(config)
    rope.ignore("max_position_embeddings")
    query_scaling = QueryScaling(rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"])
    attention = replace(llama.attention(config, config.get("sliding_window")), query_scaling=query_scaling)
    return llama.model(config, [llama.layer(config, attention)] * config["num_hidden_layers"])


def describe_mixtral(config: Config) -> Architecture:
    config.set_defaults(
        num_key_value_heads=8, max_position_embeddings=131072, rms_norm_eps=1e-5, rope_theta=1e6
    )
    router = RouterConfig(config.get("num_local_experts", 8), config.get("num_experts_per_tok", 2))
    experts = ExpertsConfig(router, config["intermediate_size"], config.activation("hidden_act", "silu"))
    layer = llama.layer(config, llama.attention(config, config.get("sliding_window")), experts)
    return replace(llama.model(config, [layer] * config["num_hidden_layers"]), renames=_MIXTRAL_RENAMES)
