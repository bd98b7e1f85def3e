"""Small models in every quantized format, by one name, for tests that do not care which file it is."""

import pytest

from tests.support import gguf_files, quantized_checkpoints

# As in a Q4_K_M file, but with a gate and its up_proj unlike too.
_MIX = {"attn_v": "Q6_K", "token_embd": "Q6_K", "blk.0.ffn_gate": "IQ4_XS", "blk.1.ffn_down": "BF16"}
_EXPERT_MIX = {"ffn_gate_exps": "Q3_K", "ffn_down_exps": "Q5_1", "attn_k": "F16", "output": "Q8_0"}
GGUF = {name: {"default_type": name} for name in (*gguf_files.BLOCK_TYPES, "F16")} | {
    "gguf-mix": {"default_type": "Q4_K", "types": _MIX, "tied": True},
    "gguf-experts": {"default_type": "Q2_K", "types": _EXPERT_MIX, "num_experts": 3},
}
# A format, and the variant if it is not the format's usual one.
_SAFETENSORS = [
    *quantized_checkpoints.FORMATS,
    "gptq-act-order qwen3_5_moe",
    "compressed-mixed gemma4-moe",
    "compressed-mixed gpt2",
    "fp8-block glm4_moe",
    "awq lfm2",
]
NAMES = [*GGUF, *_SAFETENSORS]
_QUICK = ("gguf-mix", "gguf-experts", "gptq-act-order qwen3_5_moe", "mxfp4", "fp8-block")


def parameters():
    return [pytest.param(name, marks=() if name in _QUICK else pytest.mark.slow) for name in NAMES]


def write(folder, name):
    """Returns what `--model` takes."""
    if name in GGUF:
        return gguf_files.write_llama(folder / "model.gguf", intermediate_size=256, **GGUF[name])
    quantized_checkpoints.quantized(folder, *name.split())
    return folder
