"""Published models' sizes, with one layer of each kind and weights that take no memory."""

from typing import NamedTuple

import torch
import transformers

from gpu_workers.layers.grouped_weight import combine_outputs
from gpu_workers.layers.operations import Linear
from gpu_workers.models.registry import describe
from gpu_workers.weights.checkpoint import Checkpoint
from tests.support.grouped_weights import random_weight

META = torch.device("meta")


class RealShape(NamedTuple):
    model_type: str
    sizes: dict
    # From a part of a weight's name to its form in tests/support/grouped_weights.py. The first match counts.
    forms: tuple = ()
    dtype: torch.dtype = torch.bfloat16
    num_ranks: int = 1

    def architecture(self, **changes):
        sizes = {"num_hidden_layers": 2, "max_position_embeddings": 32768} | self.sizes | changes
        return describe(transformers.AutoConfig.for_model(self.model_type, **sizes).to_dict())


def _sizes(vocab, hidden, intermediate, heads, kv_heads, **more):
    names = "vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
    return dict(zip(names, (vocab, hidden, intermediate, heads, kv_heads), strict=True)) | more


_LLAMA = _sizes(128256, 4096, 14336, 32, 8)
_QWEN = _sizes(
    151936, 2048, 6144, 32, 4, head_dim=128, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768
)
_BOTH_LAYER_TYPES = {"layer_types": ["sliding_attention", "full_attention"]}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
SHAPES = {
    "llama-3-8b": RealShape("llama", _LLAMA),
    "llama-3-8b-awq": RealShape("llama", _LLAMA, (("layers", "AWQ"),), torch.float16),
    "llama-3-8b-fp8": RealShape("llama", _LLAMA, (("layers", "FP8 by block"),)),
    "llama-3-8b-q4_k_m": RealShape(
        "llama", _LLAMA, (("v_proj", "Q6_K"), ("down_proj", "Q6_K"), ("lm_head", "Q6_K"), ("", "Q4_K"))
    ),
    "llama-3-70b-on-8": RealShape("llama", _sizes(128256, 8192, 28672, 64, 8), num_ranks=8),
    "qwen2.5-7b-gptq": RealShape("qwen2", _sizes(152064, 3584, 18944, 28, 4), (("layers", "act-order"),)),
    "qwen3-30b-a3b": RealShape("qwen3_moe", _QWEN),
    "qwen3-30b-a3b-nvfp4": RealShape("qwen3_moe", _QWEN, (("_proj", "NVFP4"),)),
    "gpt-oss-20b": RealShape(
        "gpt_oss",
        _sizes(
            201088,
            2880,
            2880,
            64,
            8,
            num_local_experts=32,
            max_position_embeddings=131072,
            **_BOTH_LAYER_TYPES,
        ),
        (("experts", "MXFP4"),),
    ),
    "gemma-4-26b-a4b": RealShape(
        "gemma4_text",
        _sizes(262144, 2816, 2112, 16, 8, head_dim=256, global_head_dim=512, **_BOTH_LAYER_TYPES)
        | {"num_global_key_value_heads": 2, "attention_k_eq_v": True, "hidden_size_per_layer_input": 0}
        | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
        | {"sliding_window": 1024, "final_logit_softcapping": 30.0},
    ),
    "qwen3.5-9b": RealShape("qwen3_5_text", _sizes(248320, 4096, 12288, 16, 4, head_dim=256, **_HYBRID)),
    # Transformers' defaults are its sizes.
    "qwen3.5-35b-a3b": RealShape("qwen3_5_moe_text", _HYBRID),
    "phi-3-mini": RealShape("phi3", _sizes(32064, 3072, 8192, 32, 32, sliding_window=2047)),
    "gpt2": RealShape("gpt2", {"max_position_embeddings": 1024}),
}


class EmptyCheckpoint(Checkpoint):
    def __init__(self, shape):
        super().__init__([])
        self._shape = shape
        self._one_output = {}

    def read_linear(self, name, layer, outputs, num_inputs):
        has_bias = self._shape.model_type in ("gpt2", "gpt_oss") and "{}" in name.pattern
        bias = torch.zeros(len(outputs)) if has_bias else None
        form = next((form for part, form in self._shape.forms if part in name.pattern), None)
        if form is None:
            return Linear(torch.empty(len(outputs), num_inputs, dtype=torch.bfloat16, device=META), bias)
        if (form, num_inputs) not in self._one_output:
            self._one_output[form, num_inputs] = random_weight(form, 1, num_inputs)
        one_output = self._one_output[form, num_inputs]
        return Linear(
            combine_outputs([one_output], lambda rows: rows[0].to(META).expand(len(outputs), -1)), bias
        )

    def read_tensor(self, name, shape):
        return torch.ones(shape)
