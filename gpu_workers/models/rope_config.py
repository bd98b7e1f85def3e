"""Reads a rotary embedding from a config, in the older keys (rope_theta, rope_scaling) or rope_parameters."""

import math

from gpu_workers import portable_math
from gpu_workers.layers.rotary import (
    LinearScaling,
    Llama3Scaling,
    LongRopeScaling,
    ProportionalScaling,
    RotaryEmbedding,
    YarnScaling,
)
from gpu_workers.models.config import Config


def rope_section(config: Config) -> Config:
    config.ignore("rope_parameters")
    return config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")


def read_rotary(config: Config, head_dim: int) -> RotaryEmbedding:
    """A family in which only part of a head can rotate gives `partial_rotary_factor` a default."""
    return _read(config, rope_section(config), head_dim, config.get("rope_theta", 10000.0))


def read_rotary_by_layer_type(config: Config, slides: bool, head_dim: int, theta: float) -> RotaryEmbedding:
    """For families whose two kinds of layer differ. The older `rope_scaling` is for full attention alone."""
    by_layer_type = config.section("rope_parameters")
    by_layer_type.ignore("sliding_attention", "full_attention")
    rope = by_layer_type.section("sliding_attention" if slides else "full_attention")
    if not slides and config.get("rope_scaling"):
        theta, rope = rope.get("rope_theta", theta), config.section("rope_scaling")
    return _read(config, rope, head_dim, theta)


def _read(config: Config, rope: Config, head_dim: int, default_theta: float) -> RotaryEmbedding:
    theta = rope.get("rope_theta", default_theta)
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type == "proportional":
        num_turning_pairs = int(rope.get("partial_rotary_factor", 1.0) * head_dim // 2)
        return RotaryEmbedding(
            head_dim, theta, ProportionalScaling(rope.get("factor", 1.0), num_turning_pairs)
        )
    dim = head_dim
    if config.has_default("partial_rotary_factor"):
        dim = int(head_dim * rope.get("partial_rotary_factor", config["partial_rotary_factor"]))
    context = config["max_position_embeddings"]
    original = config.get(
        "original_max_position_embeddings", rope.get("original_max_position_embeddings", context)
    )
    if rope_type == "default":
        return RotaryEmbedding(dim, theta)
    if rope_type == "linear":
        return RotaryEmbedding(dim, theta, LinearScaling(rope["factor"]))
    if rope_type == "llama3":
        scaling = Llama3Scaling(rope["factor"], original, rope["low_freq_factor"], rope["high_freq_factor"])
        return RotaryEmbedding(dim, theta, scaling)
    factor = rope.get("factor") or context / original
    # Early Phi-3 configs call LongRoPE "su" or "yarn".
    if rope_type == "longrope" or (rope_type in ("su", "yarn") and "long_factor" in rope):
        return _longrope(rope, dim, theta, factor, original)
    if rope_type == "yarn":
        return _yarn(rope, dim, theta, factor, original)
    raise rope.unsupported("rope_type" if "rope_type" in rope else "type")


def _yarn(rope: Config, dim: int, theta: float, factor: float, original_context: int) -> RotaryEmbedding:
    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * portable_math.log(max(1, factor))

    mscale, mscale_all_dim = rope.get("mscale"), rope.get("mscale_all_dim")
    usual_factor = (
        magnitude(mscale) / magnitude(mscale_all_dim) if mscale and mscale_all_dim else magnitude(1)
    )
    scaling = YarnScaling(
        factor=factor,
        original_context=original_context,
        beta_fast=rope.get("beta_fast") or 32,
        beta_slow=rope.get("beta_slow") or 1,
        truncate=rope.get("truncate", True),
    )
    return RotaryEmbedding(dim, theta, scaling, rope.get("attention_factor") or usual_factor)


def _longrope(rope: Config, dim: int, theta: float, factor: float, original_context: int) -> RotaryEmbedding:
    for key in ("short_factor", "long_factor"):
        if len(rope[key]) != dim // 2:
            raise rope.invalid(key, f"must have {dim // 2} entries")
    scaling = LongRopeScaling(tuple(rope["short_factor"]), tuple(rope["long_factor"]), original_context)
    usual_factor = math.sqrt(1 + portable_math.log(max(1, factor)) / portable_math.log(original_context))
    return RotaryEmbedding(dim, theta, scaling, rope.get("attention_factor") or usual_factor)
