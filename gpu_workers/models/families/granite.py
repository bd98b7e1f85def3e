"""Granite: Llama with four multipliers, and an MLP or experts."""

from dataclasses import replace

from gpu_workers.models.architecture import Architecture, ExpertsConfig, RouterConfig
from gpu_workers.models.config import Config
from gpu_workers.models.families import llama

_MOE_RENAMES = {
    ".block_sparse_moe.": ".mlp.",
    ".input_linear.weight": ".experts.gate_up_proj",
    ".output_linear.weight": ".experts.down_proj",
    ".router.layer.": ".gate.",
    ".router.": ".gate.",
}


def describe(config: Config, experts: ExpertsConfig | None = None) -> Architecture:
    config.set_defaults(max_position_embeddings=2048)
    attention = replace(llama.attention(config), scale=config.get("attention_multiplier", 1.0))
    layer = replace(
        llama.layer(config, attention, experts), residual_scale=config.get("residual_multiplier", 1.0)
    )
    return replace(
        llama.model(config, [layer] * config["num_hidden_layers"]),
        embedding_scale=config.get("embedding_multiplier", 1.0),
        logits_scale=1 / config.get("logits_scaling", 1.0),
    )


def describe_moe(config: Config) -> Architecture:
    router = RouterConfig(config.get("num_local_experts", 8), config.get("num_experts_per_tok", 2))
    experts = ExpertsConfig(router, config["intermediate_size"], config.activation("hidden_act", "silu"))
    return replace(describe(config, experts), renames=_MOE_RENAMES)
