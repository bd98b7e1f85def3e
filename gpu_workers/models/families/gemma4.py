"""Gemma 4: Gemma 3 with per-layer inputs, layers that share keys and values, and experts beside the MLP."""

from dataclasses import replace

from gpu_workers.models.architecture import (
    Architecture,
    AttentionConfig,
    ExpertsBesideMLPConfig,
    ExpertsConfig,
    FeedForwardConfig,
    MLPConfig,
    PerLayerInputConfig,
    RouterConfig,
)
from gpu_workers.models.config import Config
from gpu_workers.models.families import gemma3, llama
from gpu_workers.models.rope_config import read_rotary_by_layer_type
from gpu_workers.weights.reader import WeightName

_ROPE = {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}


def describe(config: Config) -> Architecture:
    config.set_defaults(vocab_size=262144, num_hidden_layers=30, rope_parameters=_ROPE, **gemma3.DEFAULTS)
    num_layers = config["num_hidden_layers"]
    sliding = config.sliding_layers(index % 6 != 5 for index in range(num_layers))
    sliding[-1] = False
    num_with_own_kv = num_layers - config.get("num_kv_shared_layers", 0)
    # A later layer reads the keys and values of the last of these that is of its kind.
    kv_sources = {slides: index for index, slides in enumerate(sliding[:num_with_own_kv])}
    if kv_sources.keys() != set(sliding):
        raise config.invalid("num_kv_shared_layers", "leaves a kind of layer with no keys and values to read")
    mlp = gemma3.mlp(config)
    later_mlp = replace(
        mlp, intermediate_size=mlp.intermediate_size * (2 if config.get("use_double_wide_mlp") else 1)
    )
    layers = []
    for index, slides in enumerate(sliding):
        attention, shares_kv = _attention(config, index, slides), index >= num_with_own_kv
        if shares_kv:
            attention = replace(attention, kv_from_layer=kv_sources[slides])
        layer = gemma3.layer(config, attention, _feed_forward(config, later_mlp if shares_kv else mlp))
        layers.append(replace(layer, output_scale="layers.{}.layer_scalar"))
    per_layer_input = PerLayerInputConfig(
        vocab_size=config.get("vocab_size_per_layer_input", 262144),
        size=config.get("hidden_size_per_layer_input", 256),
        activation=mlp.activation,
        norm_eps=config.get("rms_norm_eps", 1e-6),
    )
    return replace(
        gemma3.model(config, layers), per_layer_input=per_layer_input if per_layer_input.size else None
    )


def describe_unified(config: Config) -> Architecture:
    config.set_defaults(hidden_size_per_layer_input=0, sliding_window=1024, max_position_embeddings=262144)
    return describe(config)


def _attention(config: Config, index: int, slides: bool) -> AttentionConfig:
    overrides, values_are_keys = _layer_overrides(config, index, slides), config.get("attention_k_eq_v")
    head_dim, window = overrides.get("head_dim") or config["head_dim"], config.get("sliding_window", 512)
    rotary = read_rotary_by_layer_type(config, slides, head_dim, 1e4 if slides else 1e6)
    attention = llama.attention(config, window if slides else 0, qk_norm=True, rotary=rotary)
    return replace(
        attention,
        num_kv_heads=overrides.get("num_key_value_heads") or attention.num_kv_heads,
        head_dim=head_dim,
        scale=1.0,
        v_proj=attention.k_proj if values_are_keys and not slides else attention.v_proj,
        v_norm=llama.norm(config, None),
    )


def _layer_overrides(config: Config, index: int, slides: bool) -> Config:
    """Newer configs list them by layer. Older ones have two keys for all layers of full attention."""
    head_dim, num_kv_heads = config.get("global_head_dim", 512), config.get("num_global_key_value_heads")
    if "per_layer_config" not in config:
        num_kv_heads = num_kv_heads if config.get("attention_k_eq_v") else None
        return Config({} if slides else {"head_dim": head_dim, "num_key_value_heads": num_kv_heads})
    by_layer = config.section("per_layer_config")
    overrides = by_layer.section({int(key): key for key in by_layer.keys()}.get(index, ""))  # noqa: SIM118
    if other_keys := set(overrides.keys()) - {"head_dim", "num_key_value_heads"}:
        raise overrides.unsupported(min(other_keys))
    return overrides


def _feed_forward(config: Config, mlp: MLPConfig) -> FeedForwardConfig:
    if not config.get("enable_moe_block"):
        config.ignore("num_experts", "top_k_experts", "moe_intermediate_size")
        return mlp
    router = RouterConfig(
        num_experts=config["num_experts"],
        top_k=config["top_k_experts"],
        proj=WeightName("layers.{}.router.proj"),
        expert_scales="layers.{}.router.per_expert_scale",
        input_scale="layers.{}.router.scale",
    )
    return ExpertsBesideMLPConfig(
        mlp=mlp,
        mlp_post_norm=llama.norm(config, "layers.{}.post_feedforward_layernorm_1"),
        experts_norm=llama.norm(config, "layers.{}.pre_feedforward_layernorm_2"),
        experts=ExpertsConfig(router, config["moe_intermediate_size"], mlp.activation, "layers.{}.experts"),
        experts_post_norm=llama.norm(config, "layers.{}.post_feedforward_layernorm_2"),
    )
