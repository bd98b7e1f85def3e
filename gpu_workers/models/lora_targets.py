"""Lists the modules of a model that an adapter can change: every linear and embedding but routed experts."""

from collections.abc import Iterator

from gpu_workers.layers.lora import LoraTarget, LoraTargets
from gpu_workers.models.architecture import (
    Architecture,
    AttentionConfig,
    ExpertsBesideMLPConfig,
    ExpertsConfig,
    FeedForwardConfig,
    GatedDeltaNetConfig,
    MixerConfig,
    MLPConfig,
    ShortConvConfig,
)
from gpu_workers.weights.reader import WeightName

# Each weight, with its numbers of outputs and inputs.
_Linears = Iterator[tuple[WeightName, int, int]]


def lora_targets(model: Architecture) -> LoraTargets:
    width, inputs = model.hidden_size, model.per_layer_input
    targets = {
        model.embed_tokens.pattern: LoraTarget(width, model.vocab_size, is_embedding=True),
        model.lm_head.pattern: LoraTarget(model.vocab_size, width),
    }
    if inputs:
        all_layers = len(model.layers) * inputs.size
        targets["embed_tokens_per_layer"] = LoraTarget(all_layers, inputs.vocab_size, is_embedding=True)
        targets["per_layer_model_projection"] = LoraTarget(all_layers, width)
    for index, layer in enumerate(model.layers):
        linears = [*_mixer(layer.mixer, width), *_feed_forward(layer.feed_forward, width)]
        if inputs:
            linears.append((WeightName("layers.{}.per_layer_input_gate"), inputs.size, width))
            linears.append((WeightName("layers.{}.per_layer_projection"), width, inputs.size))
        # Of the weights that one module holds, the last ends where the module does.
        for name, num_outputs, num_inputs in sorted(linears, key=lambda linear: linear[0].offset):
            targets[name.pattern.format(index)] = LoraTarget(name.offset + num_outputs, num_inputs)
    return LoraTargets(targets, dict(model.renames))


def _mixer(config: MixerConfig, width: int) -> _Linears:
    match config:
        case AttentionConfig():
            queries = config.num_heads * config.head_dim
            yield config.q_proj, queries * (1 + config.has_output_gate), width
            if config.kv_from_layer is None:
                yield config.k_proj, config.num_kv_heads * config.head_dim, width
                yield config.v_proj, config.num_kv_heads * config.head_dim, width
            yield config.o_proj, width, queries
        case GatedDeltaNetConfig():
            keys, values = config.num_key_heads * config.key_dim, config.num_value_heads * config.value_dim
            yield WeightName(f"{config.prefix}.in_proj_qkv"), 2 * keys + values, width
            yield WeightName(f"{config.prefix}.in_proj_z"), values, width
            yield WeightName(f"{config.prefix}.in_proj_b"), config.num_value_heads, width
            yield WeightName(f"{config.prefix}.in_proj_a"), config.num_value_heads, width
            yield WeightName(f"{config.prefix}.out_proj"), width, values
        case ShortConvConfig():
            yield WeightName(f"{config.prefix}.in_proj"), 3 * width, width
            yield WeightName(f"{config.prefix}.out_proj"), width, width


def _feed_forward(config: FeedForwardConfig, width: int) -> _Linears:
    match config:
        case MLPConfig():
            if config.gate_proj:
                yield config.gate_proj, config.intermediate_size, width
            yield config.up_proj, config.intermediate_size, width
            yield config.down_proj, width, config.intermediate_size
        case ExpertsConfig():
            yield config.router.proj, config.router.num_experts, width
            if config.shared_expert:
                yield from _feed_forward(config.shared_expert, width)
            if config.shared_expert_gate:
                yield config.shared_expert_gate, 1, width
        case ExpertsBesideMLPConfig():
            yield from _feed_forward(config.mlp, width)
            yield from _feed_forward(config.experts, width)
