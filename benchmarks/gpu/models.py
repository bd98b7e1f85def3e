"""The shapes that the GPU benchmark runs, and their random weights."""

from typing import Any

import torch
import transformers

from gpu_workers.layers.grouped_weight import GroupedWeight, PerGroup
from gpu_workers.layers.operations import Linear
from gpu_workers.weights.checkpoint import Checkpoint
from gpu_workers.weights.reader import WeightName

_LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32768,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500000.0},
}
# A quarter of its 48 layers, so that it fits beside the Llama.
_QWEN3_30B_A3B = _LLAMA_3_8B | {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 12,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
_MODELS = {
    "llama-3-8b": ("llama", _LLAMA_3_8B),
    "llama-3-8b-int4": ("llama", _LLAMA_3_8B),
    "qwen3-30b-a3b": ("qwen3_moe", _QWEN3_30B_A3B),
    # Transformers' defaults are its sizes.
    "qwen3.5-35b-a3b": ("qwen3_5_moe_text", {}),
}
_TINY = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 1024,
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}
_GROUP_SIZE = 128


def config_of(model: str, is_tiny: bool) -> Any:
    model_type, sizes = _MODELS[model]
    if is_tiny:
        sizes = {name: _TINY.get(name, size) for name, size in sizes.items()} | {"initializer_range": 0.2}
    return transformers.AutoConfig.for_model(model_type, **sizes)


class InMemoryCheckpoint(Checkpoint):
    """Reads from a Transformers model, so that nothing has to be written to disk."""

    def __init__(self, model: Any) -> None:
        super().__init__([])
        self._tensors = {name.removeprefix("model."): tensor for name, tensor in model.state_dict().items()}

    def read_linear(self, name: WeightName, layer: int, outputs: range, num_inputs: int) -> Linear:
        return Linear(self._tensors[f"{name.pattern.format(layer)}.weight"])

    def read_tensor(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        return self._tensors[name].float()


class RandomCheckpoint(Checkpoint):
    """Makes each weight on the device. Quantized, its layers are as GPTQ's with groups of 128."""

    def __init__(self, device: torch.device, dtype: torch.dtype, is_quantized: bool) -> None:
        super().__init__([])
        self._device = device
        self._dtype = dtype
        self._is_quantized = is_quantized

    def read_linear(self, name: WeightName, layer: int, outputs: range, num_inputs: int) -> Linear:
        shape = len(outputs), num_inputs
        if not (self._is_quantized and "{}" in name.pattern):
            # A large embedding keeps tokens apart, so that they go to different experts.
            size = 4.0 if name.pattern == "embed_tokens" else num_inputs**-0.5
            return Linear(torch.randn(shape, dtype=self._dtype, device=self._device) * size)
        codes = torch.randint(1, 16, shape, dtype=torch.uint8, device=self._device)
        scales = torch.full(
            (len(outputs), -(-num_inputs // _GROUP_SIZE)), num_inputs**-0.5 / 4, dtype=torch.float16
        )
        return Linear(GroupedWeight(codes, 4, (PerGroup(scales, _GROUP_SIZE),), zero_point=8))

    def read_tensor(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.ones(shape)
