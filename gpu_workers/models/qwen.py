"""Qwen2: Llama with biases and, in some layers, a window. Qwen3 also normalises each head."""

from dataclasses import replace

from gpu_workers.models import llama
from gpu_workers.models.architecture import Architecture, Config
from gpu_workers.weights.checkpoint import WeightName


def describe_qwen2(config: Config) -> Architecture:
    base = llama.describe(config)
    window = config.get("use_sliding_window") and config.get("sliding_window", 4096)
    if layer_types := config.get("layer_types"):
        sliding = [layer_type == "sliding_attention" for layer_type in layer_types]
    else:
        sliding = [layer >= config.get("max_window_layers", 28) for layer in range(base.num_layers)]
    return replace(base, sliding_windows=tuple(window if window and slides else 0 for slides in sliding))


def describe_qwen3(config: Config) -> Architecture:
    names = replace(
        llama.WEIGHT_NAMES,
        q_norm=WeightName("layers.{}.self_attn.q_norm"),
        k_norm=WeightName("layers.{}.self_attn.k_norm"),
    )
    return replace(describe_qwen2({"head_dim": 128, **config}), weight_names=names)
