"""gpt-oss: experts with a clamped activation, attention sinks, and a short window in every other layer."""

from dataclasses import replace

from gpu_workers.layers.operations import ClampedSwiGLU
from gpu_workers.models.architecture import Architecture, ExpertsConfig, RouterConfig
from gpu_workers.models.config import Config
from gpu_workers.models.families import llama
from gpu_workers.weights.reader import WeightName

_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def describe(config: Config) -> Architecture:
    config.set_defaults(num_key_value_heads=8, head_dim=64, max_position_embeddings=131072, rms_norm_eps=1e-5)
    config.set_defaults(rope_theta=150000.0, rope_parameters=_ROPE)
    # The first two repeat other keys. The experts' activation is always the clamped one.
    config.ignore("experts_per_token", "initial_context_length", "hidden_act")
    router = RouterConfig(
        num_experts=config.get("num_local_experts", 128),
        top_k=config.get("num_experts_per_tok", 4),
        proj=WeightName("layers.{}.mlp.router"),
    )
    clamped = ClampedSwiGLU(config.get("swiglu_alpha", 1.702), config.get("swiglu_limit", 7.0))
    experts = ExpertsConfig(
        router, config["intermediate_size"], "none", is_interleaved=True, clamped_swiglu=clamped
    )
    window, layers = config.get("sliding_window", 128), []
    for slides in config.sliding_layers(index % 2 == 0 for index in range(config["num_hidden_layers"])):
        attention = replace(
            llama.attention(config, window if slides else 0), sinks="layers.{}.self_attn.sinks"
        )
        layers.append(llama.layer(config, attention, experts))
    return llama.model(config, layers)
