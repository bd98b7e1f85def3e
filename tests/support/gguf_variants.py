"""The small models of `checkpoints`, as far as GGUF can describe them, and a writer of their files.

tests/llama_cpp checks that it writes what llama.cpp's converter does.
"""

from tests.support import checkpoints

_SIX_LAYERS = {"num_hidden_layers": 6, "layer_types": None}
# The converter drops what these replace.
_CHANGES = {
    "llama": {},
    "llama3": {},
    "llama-yarn": {},
    "mistral": {"sliding_window": None},
    "mixtral": {"sliding_window": None},
    "ministral3": {},
    "smollm3": {"use_sliding_window": False, "sliding_window": None},
    "granite": {},
    "granitemoe": {},
    "qwen2": {"use_sliding_window": False},
    "qwen3": {},
    "qwen3_moe": {"norm_topk_prob": True},
    "qwen3_5": {},
    "qwen3_5_moe": {},
    "phi3": {},
    "olmo3": {},
    "gemma3": _SIX_LAYERS | {"query_pre_attn_scalar": 22},
    "gemma4": {},
    "gemma4-moe": {},
    "gemma4-unified": {},
    "glm4_moe": {"num_nextn_predict_layers": 0},
    "gpt_oss": {"swiglu_limit": 7.0},
    "lfm2": {},
    "gpt2": {"scale_attn_by_inverse_layer_idx": False, "n_ctx": 400},
}
VARIANTS = list(_CHANGES)


def random_model(variant, **changes):
    family, sizes = checkpoints.VARIANTS[variant]
    return checkpoints.random_model(family, sizes | _CHANGES[variant] | changes)
