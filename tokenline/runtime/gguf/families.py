"""For each architecture of llama.cpp that we run, the config of our family.

What the converter leaves out has the value that llama.cpp assumes.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

from tokenline.runtime.gguf.hyperparameters import Hyperparameters
from tokenline.runtime.gguf.rope import original_context, plain_rope, rope_parameters

ConfigJson = dict[str, Any]

_KV_HEADS, _WINDOW = "attention.head_count_kv", "attention.sliding_window"
_WINDOW_PATTERN = "attention.sliding_window_pattern"
# Values of `expert_gating_func`.
_UNSTATED, _SOFTMAX, _SIGMOID = 0, 1, 2
_GEMMA3_27B_LAYERS = 62


def _llama(keys: Hyperparameters) -> ConfigJson:
    """Mistral and Mixtral are stored under this name too."""
    config, window = _with_mlp(keys, "llama"), keys.count(_WINDOW, 0)
    if keys.count("expert_count", 0):
        return config | _softmax_experts(keys) | {"model_type": "mixtral", "sliding_window": window or None}
    return config | {"model_type": "mistral", "sliding_window": window} if window else config


def _mistral3(keys: Hyperparameters) -> ConfigJson:
    config = _llama(keys)
    if not (beta := keys.number("attention.temperature_scale", 0)):
        return config
    keys.require("expert_count", 0)
    scaling = {"llama_4_scaling_beta": beta, "original_max_position_embeddings": original_context(keys)}
    return config | {"model_type": "ministral3", "rope_parameters": config["rope_parameters"] | scaling}


def _smollm3(keys: Hyperparameters) -> ConfigJson:
    config, key = _with_mlp(keys, "smollm3"), "attention.rope_pattern"
    return config | {"no_rope_layers": keys.by_layer(key)} if key in keys else config


def _granite(keys: Hyperparameters) -> ConfigJson:
    # Granite 4 says with this whether it has a rotary embedding.
    keys.require("rope.scaling.finetuned", True)
    # Its models with attention alone keep the keys of its hybrids.
    ssm_keys = ("conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank")
    keys.ignore("expert_shared_feed_forward_length", *(f"ssm.{key}" for key in ssm_keys))
    config = _with_mlp(keys, "granite")
    return config | {
        "attention_multiplier": keys.number("attention.scale", 0) or 1 / math.sqrt(config["head_dim"]),
        "embedding_multiplier": keys.number("embedding_scale", 0) or 1.0,
        "residual_multiplier": keys.number("residual_scale", 0) or 1.0,
        "logits_scaling": keys.number("logit_scale", 0) or 1.0,
    }


def _granite_moe(keys: Hyperparameters) -> ConfigJson:
    keys.require("expert_shared_feed_forward_length", 0)
    return _granite(keys) | _softmax_experts(keys) | {"model_type": "granitemoe"}


def _qwen2(keys: Hyperparameters) -> ConfigJson:
    # Early converters wrote it as true for every Qwen 1.5, and llama.cpp never read it.
    keys.ignore("use_parallel_residual")
    return _with_mlp(keys, "qwen2")


def _qwen3_moe(keys: Hyperparameters) -> ConfigJson:
    keys.require("expert_shared_feed_forward_length", 0)
    # Ollama's name for `expert_weights_norm`.
    keys.require("norm_top_k_prob", True)
    return {
        **_with_mlp(keys, "qwen3_moe"),
        **_softmax_experts(keys),
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


def _qwen3_5(keys: Hyperparameters) -> ConfigJson:
    return _qwen3_5_mixers(keys, "qwen3_5_text") | {"intermediate_size": keys.size("feed_forward_length")}


def _qwen3_5_moe(keys: Hyperparameters) -> ConfigJson:
    keys.ignore("feed_forward_length")
    return {
        **_qwen3_5_mixers(keys, "qwen3_5_moe_text"),
        **_softmax_experts(keys, "num_experts"),
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
        "shared_expert_intermediate_size": keys.size("expert_shared_feed_forward_length"),
    }


def _qwen3_5_mixers(keys: Hyperparameters, model_type: str) -> ConfigJson:
    # For text, all axes of the multimodal rotary have the same position.
    keys.ignore("rope.dimension_sections")
    interval, key = keys.size("full_attention_interval", 4), "attention.recurrent_layers"
    recurrent = keys.by_layer(key) if key in keys else _all_but_every(interval, keys.num_layers)
    num_value_heads = keys.size("ssm.time_step_rank")
    return _llama_like(keys, model_type, can_be_partial=True) | {
        "layer_types": _layer_types(recurrent, "linear_attention"),
        "linear_num_key_heads": keys.size("ssm.group_count"),
        "linear_num_value_heads": num_value_heads,
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_value_head_dim": keys.size("ssm.inner_size") // num_value_heads,
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
    }


def _phi3(keys: Hyperparameters) -> ConfigJson:
    return _with_mlp(keys, "phi3", can_be_partial=True) | {
        "original_max_position_embeddings": original_context(keys),
        "sliding_window": keys.count(_WINDOW, 0) or None,
    }


def _olmo2(keys: Hyperparameters) -> ConfigJson:
    """Olmo 3, and OLMo 2, which is the same without windows."""
    config = _with_mlp(keys, "olmo3") | _windows(keys, 4)
    return _with_window_rope(keys, config, config["rope_parameters"]["rope_theta"])


def _gemma3(keys: Hyperparameters) -> ConfigJson:
    config = _with_mlp(keys, "gemma3_text") | _windows(keys, 6) | _softcap(keys)
    # No key has the scale of the scores, so llama.cpp knows the one model that differs by its depth.
    is_27b = keys.num_layers == _GEMMA3_27B_LAYERS
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return _with_window_rope(keys, config, 1e4) | {"query_pre_attn_scalar": scalar}


def _gemma4(keys: Hyperparameters) -> ConfigJson:
    windows = _windows(keys, 6)
    full_layers = [index for index, kind in enumerate(windows["layer_types"]) if kind == "full_attention"]
    if keys.num_layers - 1 not in full_layers:
        raise keys.unsupported(_WINDOW_PATTERN)
    kv_heads = keys.by_layer(_KV_HEADS)
    config = _llama_like(keys, "gemma4_text", num_kv_heads=kv_heads[0]) | windows | _softcap(keys)
    window_head_dim = keys.size("attention.key_length_swa")
    keys.require("attention.value_length_swa", window_head_dim)
    keys.require("rope.dimension_count_swa", window_head_dim)
    head_dims = [
        config["head_dim"] if index in full_layers else window_head_dim for index in range(keys.num_layers)
    ]
    num_shared = keys.count("attention.shared_kv_layers", 0)
    if num_shared >= keys.num_layers:
        raise keys.unsupported("attention.shared_kv_layers")
    sizes = keys.by_layer("feed_forward_length")
    is_double_wide = sizes[-1] != sizes[0]
    if sizes != [sizes[0]] * (len(sizes) - num_shared) + [sizes[0] * (1 + is_double_wide)] * num_shared:
        raise keys.unsupported("feed_forward_length")
    first_full = f"blk.{full_layers[0]}"
    config |= {
        "head_dim": window_head_dim,
        "per_layer_config": {
            str(index): {"head_dim": head_dim, "num_key_value_heads": kv_heads[index]}
            for index, head_dim in enumerate(head_dims)
            if (head_dim, kv_heads[index]) != (window_head_dim, kv_heads[0])
        },
        "attention_k_eq_v": not any(keys.has_tensor(f"{first_full}.attn_{to}.weight") for to in ("v", "qkv")),
        "num_kv_shared_layers": num_shared,
        "intermediate_size": sizes[0],
        "use_double_wide_mlp": is_double_wide,
        "hidden_size_per_layer_input": keys.count("embedding_length_per_layer_input", 0),
    }
    if config["hidden_size_per_layer_input"]:
        config["vocab_size_per_layer_input"] = keys.num_rows("per_layer_token_embd.weight")
    return _with_window_rope(keys, config, 1e4) | _gemma4_experts(keys)


def _gemma4_experts(keys: Hyperparameters) -> ConfigJson:
    if not keys.has_tensor("blk.0.ffn_gate_inp.weight"):
        keys.ignore("expert_count", "expert_used_count", "expert_feed_forward_length")
        return {}
    return _softmax_experts(keys, "num_experts", "top_k_experts") | {
        "enable_moe_block": True,
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
    }


def _glm4_moe(keys: Hyperparameters) -> ConfigJson:
    keys.ignore("rope.dimension_sections")
    keys.require("expert_gating_func", _SIGMOID, _UNSTATED)
    return _with_mlp(keys, "glm4_moe", can_be_partial=True) | {
        "use_qk_norm": keys.has_tensor("blk.0.attn_q_norm.weight"),
        "n_routed_experts": keys.size("expert_count"),
        "num_experts_per_tok": keys.size("expert_used_count"),
        "n_group": keys.count("expert_group_count", 0) or 1,
        "topk_group": keys.count("expert_group_used_count", 0) or 1,
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
        "n_shared_experts": keys.count("expert_shared_count"),
        "first_k_dense_replace": keys.count("leading_dense_block_count", 0),
        "routed_scaling_factor": keys.number("expert_weights_scale", 0) or 1.0,
        "norm_topk_prob": bool(keys.count("expert_weights_norm", False)),
    }


def _gpt_oss(keys: Hyperparameters) -> ConfigJson:
    keys.ignore("feed_forward_length")
    config = _llama_like(keys, "gpt_oss", truncates_yarn=False) | _windows(keys, 2) | _softmax_experts(keys)
    keys.require("rope.freq_base_swa", keys.get("rope.freq_base", 1e4))
    return config | {"intermediate_size": keys.size("expert_feed_forward_length")}


def _lfm2(keys: Hyperparameters) -> ConfigJson:
    keys.require(_WINDOW, 0)
    # A convolution has none.
    kv_heads = keys.by_layer(_KV_HEADS)
    num_kv_heads = keys.one_value(_KV_HEADS, [count for count in kv_heads if count])
    config = _llama_like(keys, "lfm2", num_kv_heads=num_kv_heads)
    config["norm_eps"] = config.pop("rms_norm_eps")
    return config | {
        "layer_types": _layer_types((not count for count in kv_heads), "conv"),
        "conv_L_cache": keys.size("shortconv.l_cache"),
        "intermediate_size": keys.size("feed_forward_length"),
        "block_auto_adjust_ff_dim": False,
    }


def _gpt2(keys: Hyperparameters) -> ConfigJson:
    # The converter writes four times the width, whatever the model has.
    keys.ignore("feed_forward_length")
    keys.require(_KV_HEADS, keys.size("attention.head_count"))
    return _vocabulary(keys) | {
        "model_type": "gpt2",
        "n_embd": keys.size("embedding_length"),
        "n_head": keys.size("attention.head_count"),
        "n_layer": keys.num_layers,
        "n_positions": keys.size("context_length"),
        "n_inner": keys.num_rows("blk.0.ffn_up.weight"),
        "layer_norm_epsilon": keys.number("attention.layer_norm_epsilon"),
    }


def _vocabulary(keys: Hyperparameters) -> ConfigJson:
    keys.ignore("vocab_size")
    return {
        "vocab_size": keys.num_rows("token_embd.weight"),
        "tie_word_embeddings": not keys.has_tensor("output.weight"),
    }


def _llama_like(
    keys: Hyperparameters,
    model_type: str,
    num_kv_heads: int | None = None,
    can_be_partial: bool = False,
    truncates_yarn: bool = True,
) -> ConfigJson:
    # The converter copies it from a config that has it, though these families have no layer norm.
    keys.ignore("attention.layer_norm_epsilon")
    hidden_size, num_heads = keys.size("embedding_length"), keys.size("attention.head_count")
    head_dim = keys.size("attention.key_length", hidden_size // num_heads)
    keys.require("attention.value_length", head_dim)
    return {
        "model_type": model_type,
        **_vocabulary(keys),
        "hidden_size": hidden_size,
        "num_hidden_layers": keys.num_layers,
        "num_attention_heads": num_heads,
        "num_key_value_heads": num_kv_heads or keys.size(_KV_HEADS, num_heads),
        "head_dim": head_dim,
        "max_position_embeddings": keys.size("context_length"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope_parameters(keys, head_dim, can_be_partial, truncates_yarn),
    }


def _with_mlp(keys: Hyperparameters, model_type: str, can_be_partial: bool = False) -> ConfigJson:
    config = _llama_like(keys, model_type, can_be_partial=can_be_partial)
    return config | {"intermediate_size": keys.size("feed_forward_length")}


def _softmax_experts(
    keys: Hyperparameters, count_key: str = "num_local_experts", top_k_key: str = "num_experts_per_tok"
) -> ConfigJson:
    keys.require("expert_gating_func", _SOFTMAX, _UNSTATED)
    keys.require("expert_weights_norm", True)
    keys.require("expert_weights_scale", 1.0, 0.0)
    return {count_key: keys.size("expert_count"), top_k_key: keys.size("expert_used_count")}


def _windows(keys: Hyperparameters, usual_period: int) -> ConfigJson:
    """The pattern is a flag for each layer, or the distance between layers with full attention."""
    window, pattern = keys.count(_WINDOW, 0), keys.get(_WINDOW_PATTERN, usual_period)
    if isinstance(pattern, list):
        slides = keys.by_layer(_WINDOW_PATTERN)
    else:
        slides = _all_but_every(keys.count(_WINDOW_PATTERN, usual_period), keys.num_layers)
    layer_types = _layer_types((window and flag for flag in slides), "sliding_attention")
    return {"sliding_window": window or None, "layer_types": layer_types}


def _with_window_rope(keys: Hyperparameters, config: ConfigJson, usual_theta: float) -> ConfigJson:
    """Layers with a window have a base of their own, and no scaling."""
    sliding = plain_rope(keys, "rope.freq_base_swa", usual_theta)
    by_layer_type = {"full_attention": config["rope_parameters"], "sliding_attention": sliding}
    return config | {"rope_parameters": by_layer_type}


def _softcap(keys: Hyperparameters) -> ConfigJson:
    return {"final_logit_softcapping": keys.number("final_logit_softcapping", 0) or None}


def _all_but_every(period: int, num_layers: int) -> list[int]:
    return [not period or (index + 1) % period != 0 for index in range(num_layers)]


def _layer_types(flags: Iterable[int], flagged_type: str) -> list[str]:
    return [flagged_type if flag else "full_attention" for flag in flags]


FAMILIES: dict[str, Callable[[Hyperparameters], ConfigJson]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "smollm3": _smollm3,
    "granite": _granite,
    "granitemoe": _granite_moe,
    "qwen2": _qwen2,
    "qwen3": lambda keys: _with_mlp(keys, "qwen3"),
    "qwen3moe": _qwen3_moe,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "phi3": _phi3,
    "olmo2": _olmo2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "glm4moe": _glm4_moe,
    "gpt-oss": _gpt_oss,
    "lfm2": _lfm2,
    "gpt2": _gpt2,
}
