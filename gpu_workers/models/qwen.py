"""Qwen2: Llama with biases and, in some layers, a window. Qwen3 also normalises each head."""

from dataclasses import replace

from gpu_workers.models import llama
from gpu_workers.models.architecture import Architecture, Config, Stored


def describe_qwen2(config: Config) -> Architecture:
    base = llama.describe(config)
    window = config.get("use_sliding_window") and config.get("sliding_window", 4096)
    if kinds := config.get("layer_types"):
        sliding = [kind == "sliding_attention" for kind in kinds]
    else:
        sliding = [layer >= config.get("max_window_layers", 28) for layer in range(base.layers)]
    return replace(base, windows=tuple(window if window and slides else 0 for slides in sliding))


def describe_qwen3(config: Config) -> Architecture:
    layout = replace(
        llama.LAYOUT,
        query_norm=Stored("layers.{}.self_attn.q_norm"),
        key_norm=Stored("layers.{}.self_attn.k_norm"),
    )
    return replace(describe_qwen2({"head_dim": 128, **config}), layout=layout)
