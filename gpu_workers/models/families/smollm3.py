"""SmolLM3: Llama with no rotary embedding in every fourth layer."""

from dataclasses import replace

from gpu_workers.models.architecture import Architecture
from gpu_workers.models.config import Config
from gpu_workers.models.families import llama


def describe(config: Config) -> Architecture:
    config.set_defaults(num_key_value_heads=4, max_position_embeddings=32768, rope_theta=2e6)
    config.set_defaults(tie_word_embeddings=True)
    config.ignore("max_window_layers")
    num_layers, interval = config["num_hidden_layers"], config.get("no_rope_layer_interval", 4)
    # Despite the key's name, a 1 means that the layer has it.
    has_rope = config.get("no_rope_layers") or [(index + 1) % interval for index in range(num_layers)]
    if len(has_rope) < num_layers:
        raise config.invalid("no_rope_layers", "must have an entry for each layer")
    window, uses_window = config.get("sliding_window"), config.get("use_sliding_window")
    sliding = config.sliding_layers(uses_window and not rotates for rotates in has_rope[:num_layers])
    layers = []
    for slides, rotates in zip(sliding, has_rope, strict=False):
        attention = llama.attention(config, window if slides else 0)
        layers.append(llama.layer(config, attention if rotates else replace(attention, rotary=None)))
    return llama.model(config, layers)
