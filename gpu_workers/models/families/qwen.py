"""Qwen2: Llama with biases and optional windows. Qwen3 normalises each head, and may have experts."""

from gpu_workers.models.architecture import Architecture, ExpertsConfig, RouterConfig
from gpu_workers.models.config import Config
from gpu_workers.models.families import llama


def describe_qwen2(config: Config, qk_norm: bool = False) -> Architecture:
    config.set_defaults(max_position_embeddings=32768)
    window, first_sliding = _window(config), config.get("max_window_layers", 28)
    sliding = config.sliding_layers(index >= first_sliding for index in range(config["num_hidden_layers"]))
    mixers = [llama.attention(config, window if slides else 0, qk_norm) for slides in sliding]
    return llama.model(config, [llama.layer(config, mixer) for mixer in mixers])


def describe_qwen3(config: Config) -> Architecture:
    config.set_defaults(head_dim=128)
    return describe_qwen2(config, qk_norm=True)


def describe_qwen3_moe(config: Config) -> Architecture:
    config.set_defaults(max_position_embeddings=32768, num_key_value_heads=4)
    # Every layer has the window. Qwen3-Coder's config spells out what holds for the whole family.
    config.ignore("max_window_layers")
    config.require("use_qk_norm", True)
    config.require("shared_expert_intermediate_size", 0)
    attention, mlp = llama.attention(config, _window(config), qk_norm=True), llama.mlp(config)
    router = RouterConfig(
        num_experts=config.get("num_local_experts", config.get("num_experts", 128)),
        top_k=config.get("num_experts_per_tok", 8),
        renormalize=config.get("norm_topk_prob", False),
    )
    experts = ExpertsConfig(router, config.get("moe_intermediate_size", 768), mlp.activation)
    dense_layers, sparse_step = config.get("mlp_only_layers") or (), config.get("decoder_sparse_step", 1)
    layers = []
    for index in range(config["num_hidden_layers"]):
        is_sparse = router.num_experts and index not in dense_layers and (index + 1) % sparse_step == 0
        layers.append(llama.layer(config, attention, experts if is_sparse else mlp))
    return llama.model(config, layers)


def _window(config: Config) -> int | None:
    window: int | None = config.get("sliding_window", 4096)
    return window if config.get("use_sliding_window") else None
