"""A small model with one layer of each kind that a real one has, and random weights for it."""

import re
from dataclasses import replace
from typing import TypeVar

import torch

from gpu_workers.backends.cuda.tilings import Gpu
from gpu_workers.layers.grouped_weight import GroupedWeight, PerGroup
from gpu_workers.layers.lora import LoraModule, LoraTargets, LoraWeights
from gpu_workers.layers.operations import Linear
from gpu_workers.layers.weight import Weight
from gpu_workers.models.architecture import (
    Architecture,
    AttentionConfig,
    ExpertsBesideMLPConfig,
    ExpertsConfig,
    FeedForwardConfig,
    GatedDeltaNetConfig,
    LayerConfig,
    MixerConfig,
    MLPConfig,
)
from gpu_workers.weights.checkpoint import Checkpoint
from gpu_workers.weights.quantization import to_int4
from gpu_workers.weights.reader import WeightName

_FeedForward = TypeVar("_FeedForward", bound=FeedForwardConfig)

_VOCAB_SIZE, _HIDDEN_SIZE, _INTERMEDIATE_SIZE = 272, 144, 208
_LORA_RANK = 4
_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def small_model(real: Architecture, max_model_len: int) -> Architecture:
    """Heads keep their size, and routers their experts, since the kernels' tiles go by those."""
    kinds: dict[str, LayerConfig] = {}
    for layer in real.layers:
        small = replace(
            layer, mixer=_small_mixer(layer.mixer, max_model_len), feed_forward=_small(layer.feed_forward)
        )
        # Some families scale each layer's attention differently.
        kinds.setdefault(re.sub(r"\bscale=[^,]*", "", repr(small)), small)
    per_layer_input = real.per_layer_input and replace(real.per_layer_input, vocab_size=_VOCAB_SIZE)
    return replace(
        real,
        vocab_size=_VOCAB_SIZE,
        max_model_len=max_model_len,
        hidden_size=_HIDDEN_SIZE,
        layers=tuple(kinds.values()),
        per_layer_input=per_layer_input,
    )


def scaled_down(gpu: Gpu, model: Architecture, num_rows: int) -> Gpu:
    """One on which the small model, in steps of up to `num_rows`, takes every tiling that a real one may."""
    few_rows_per_expert = gpu.few_rows_per_expert
    for layer in model.layers:
        experts = layer.feed_forward
        experts = experts.experts if isinstance(experts, ExpertsBesideMLPConfig) else experts
        if isinstance(experts, ExpertsConfig):
            rows_per_expert = num_rows * experts.router.top_k // experts.router.num_experts
            few_rows_per_expert = min(few_rows_per_expert, max(1, rows_per_expert // 2))
    # The hidden size then takes the narrowest tiles, and the other sizes do not.
    return gpu._replace(num_multiprocessors=_HIDDEN_SIZE // 16, few_rows_per_expert=few_rows_per_expert)


def _small_mixer(mixer: MixerConfig, max_model_len: int) -> MixerConfig:
    match mixer:
        case AttentionConfig():
            return replace(
                mixer,
                num_heads=mixer.num_heads // mixer.num_kv_heads,
                num_kv_heads=1,
                # Random heads that are not scaled down would attend to one key, and show any rounding.
                scale=min(mixer.scale, mixer.head_dim**-0.5),
                sliding_window=mixer.sliding_window and 2 * max_model_len // 3,
                kv_from_layer=None,
            )
        case GatedDeltaNetConfig():
            return replace(
                mixer, num_key_heads=1, num_value_heads=mixer.num_value_heads // mixer.num_key_heads
            )
    return mixer


def _small(config: _FeedForward) -> _FeedForward:
    if isinstance(config, ExpertsBesideMLPConfig):
        return replace(config, mlp=_small(config.mlp), experts=_small(config.experts))
    if isinstance(config, ExpertsConfig):
        shared_expert = config.shared_expert and _small(config.shared_expert)
        return replace(config, intermediate_size=_INTERMEDIATE_SIZE, shared_expert=shared_expert)
    assert isinstance(config, MLPConfig)
    return replace(config, intermediate_size=_INTERMEDIATE_SIZE)


class RandomCheckpoint(Checkpoint):
    """Any two give the same weights, if they are asked for them in the same order."""

    def __init__(self, is_quantized: bool) -> None:
        super().__init__([])
        self._is_quantized = is_quantized
        self._generator = torch.Generator().manual_seed(0)

    def read_linear(self, name: WeightName, layer: int, outputs: range, num_inputs: int) -> Linear:
        weight = (self._random(len(outputs), num_inputs) / num_inputs**0.5).bfloat16()
        bias = self._random(len(outputs)) / 10
        return Linear(_quantized(weight, name.pattern) if self._is_quantized else weight, bias)

    def read_tensor(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        return 1 + self._random(*shape) / 10

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator)


def _quantized(weight: torch.Tensor, name: str) -> Weight:
    """Between them, a model's weights have each kind of code and of factor. A head or a table stays dense."""
    if "{}" not in name:
        return weight
    scales = (PerGroup(weight.abs().amax(1, keepdim=True) / 12, weight.shape[1]),)
    if name.endswith("down_proj"):
        return GroupedWeight((weight / scales[0].values).to(torch.float8_e4m3fn), 8, scales)
    if name.endswith("o_proj"):
        return GroupedWeight(to_int4(weight).codes, 4, scales, table=_FP4)
    if name.endswith("v_proj"):
        return GroupedWeight((weight / scales[0].values + 16).to(torch.uint8), 5, scales, zero_point=16)
    if name.endswith("q_proj"):
        return replace(to_int4(weight), input_order=torch.arange(weight.shape[1]).flip(0))
    if name.endswith(("gate_proj", "up_proj")):
        # As in a K-quant.
        steps = PerGroup(torch.full((len(weight), -(-weight.shape[1] // 32)), 2, dtype=torch.uint8), 32)
        least = PerGroup(-7.5 * scales[0].values, weight.shape[1])
        return GroupedWeight(to_int4(weight).codes, 4, (*scales, steps), offsets=(least, steps))
    return to_int4(weight)


def random_adapter(targets: LoraTargets) -> LoraWeights:
    generator, adapter = torch.Generator().manual_seed(0), {}
    for name, target in targets.by_module.items():
        a = torch.randn(_LORA_RANK, target.num_inputs, generator=generator) / target.num_inputs**0.5
        b = torch.randn(target.num_outputs, _LORA_RANK, generator=generator)
        adapter[name] = LoraModule(a, b, 1 / _LORA_RANK, target.is_embedding)
    return adapter
