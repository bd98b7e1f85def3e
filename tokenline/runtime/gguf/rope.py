"""A GGUF file's rotary embedding, as Transformers' `rope_parameters`."""

import math
import struct
from decimal import Decimal
from typing import Any

from gguf.constants import GGMLQuantizationType

from tokenline.errors import StartupError
from tokenline.runtime.gguf.hyperparameters import Hyperparameters, shortest_decimal

_FREQUENCY_FACTORS = "rope_freqs.weight"
_SHORT_FACTORS, _LONG_FACTORS = "rope_factors_short.weight", "rope_factors_long.weight"
# They go into the config, so they are not read as weights.
ROPE_TENSORS = (_FREQUENCY_FACTORS, _SHORT_FACTORS, _LONG_FACTORS)
# Gemma 4's pairs that do not turn have their frequencies divided by this.
_STILL = 1e30
_ORIGINAL_CONTEXT = "rope.scaling.original_context_length"


def rope_parameters(
    keys: Hyperparameters, head_dim: int, can_be_partial: bool = False, truncates_yarn: bool = True
) -> dict[str, Any]:
    """Of the layers with full attention, in a family whose other layers differ."""
    rotary_dim = keys.size("rope.dimension_count", head_dim)
    if rotary_dim % 2 or rotary_dim > head_dim or (rotary_dim < head_dim and not can_be_partial):
        raise keys.unsupported("rope.dimension_count")
    rope = plain_rope(keys, "rope.freq_base", 1e4) | _scaling(keys, rotary_dim, truncates_yarn)
    return rope | {"partial_rotary_factor": _fraction(rotary_dim, head_dim)} if can_be_partial else rope


def plain_rope(keys: Hyperparameters, theta_key: str, default_theta: float) -> dict[str, Any]:
    if (theta := keys.number(theta_key, default_theta)) <= 1:
        raise keys.invalid(theta_key, "must be above 1")
    return {"rope_type": "default", "rope_theta": theta}


def original_context(keys: Hyperparameters) -> int:
    return keys.count(_ORIGINAL_CONTEXT, 0) or keys.size("context_length")


def _scaling(keys: Hyperparameters, rotary_dim: int, truncates_yarn: bool) -> dict[str, Any]:
    keys.ignore("rope.scaling.finetuned", _ORIGINAL_CONTEXT)
    keys.require("rope.scaling.type", "linear", "none", "yarn", "longrope")
    kind = keys.get("rope.scaling.type", "linear")
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 0)) or 1.0
    magnitude = keys.number("rope.scaling.attn_factor", 1.0)
    tensors = [name for name in ROPE_TENSORS if keys.has_tensor(name)]
    if kind == "yarn" and not tensors:
        return _yarn(keys, factor, magnitude, truncates_yarn)
    if kind == "none":
        factor = 1.0
    if kind != "yarn" and tensors == [_SHORT_FACTORS, _LONG_FACTORS]:
        short, long = (_read_factors(keys, name, rotary_dim // 2) for name in tensors)
        return _divided(short, long, factor, magnitude, original_context(keys))
    if kind in ("yarn", "longrope") or tensors not in ([], [_FREQUENCY_FACTORS]):
        beside = " and ".join(tensors) or "no tensors of factors"
        raise keys.invalid("rope.scaling.type", f"is {kind!r} with {beside}, which is not supported")
    factors = _read_factors(keys, tensors[0], rotary_dim // 2) if tensors else [1.0] * (rotary_dim // 2)
    num_turning = factors.count(1.0)
    if magnitude == 1 and num_turning == len(factors):
        return {} if factor == 1 else {"rope_type": "linear", "factor": factor}
    turns_whole_head = rotary_dim == keys.count("attention.key_length", 0)
    if magnitude == 1 and turns_whole_head and set(factors[num_turning:]) == {_STILL}:
        fraction = _fraction(2 * num_turning, rotary_dim)
        return {"rope_type": "proportional", "factor": factor, "partial_rotary_factor": fraction}
    # Llama 3's scaling is stored as its result. That is LongRoPE whose context never counts as long.
    return _divided(factors, factors, factor, magnitude, keys.size("context_length"))


def _divided(
    short: list[float], long: list[float], factor: float, magnitude: float, context: int
) -> dict[str, Any]:
    return {
        "rope_type": "longrope",
        "short_factor": [one * factor for one in short],
        "long_factor": [one * factor for one in long],
        "attention_factor": magnitude,
        "original_max_position_embeddings": context,
    }


def _yarn(keys: Hyperparameters, factor: float, magnitude: float, truncates: bool) -> dict[str, Any]:
    keys.require("rope.scaling.yarn_ext_factor", 1.0, -1.0)
    rope = {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original_context(keys),
        "beta_fast": keys.number("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": keys.number("rope.scaling.yarn_beta_slow", 1),
        "truncate": bool(keys.count("rope.scaling.yarn_truncate", truncates)),
    }
    # The converter puts two things under this key: Transformers' `attention_factor`, which replaces the usual
    # factor and is at least 1, and vLLM's `attn_factor`, which models use to scale the usual one down.
    stated = keys.number("rope.scaling.yarn_attn_factor", 0)
    all_dim = keys.number("rope.scaling.yarn_log_multiplier", 0)
    if stated >= 1:
        return rope | {"attention_factor": stated * magnitude}
    magnitude *= stated or 1
    if magnitude == 1:
        return rope | {"mscale": 1.0, "mscale_all_dim": all_dim} if all_dim else rope
    # Unlike the maths library's logarithm, this one is the same everywhere.
    growth = 0.1 * float(Decimal(max(1, factor)).ln())
    return rope | {"attention_factor": magnitude * (1 + growth) / (1 + all_dim * growth)}


def _read_factors(keys: Hyperparameters, name: str, num_pairs: int) -> list[float]:
    tensor = keys.header.tensors[name]
    if tensor.type == GGMLQuantizationType.F32 and tensor.shape == (num_pairs,):
        with tensor.path.open("rb") as file:
            file.seek(tensor.offset)
            factors = struct.unpack(f"<{num_pairs}f", file.read(tensor.num_bytes))
        if all(0 < factor < math.inf for factor in factors):
            return list(map(shortest_decimal, factors))
    raise StartupError(f"The tensor {name} in {tensor.path} must be {num_pairs} positive numbers in F32.")


def _fraction(part: int, whole: int) -> float:
    """Readers multiply it by `whole` and round down."""
    fraction = part / whole
    return fraction if int(whole * fraction) == part else math.nextafter(fraction, 1)
