"""The small models of `checkpoints`, as far as GGUF can describe them, and a writer of their files.

tests/llama_cpp checks that it writes what llama.cpp's converter does.
"""

import re

import gguf
import torch

from tests.support import checkpoints
from tests.support.gguf_files import tokenizer_metadata, write_gguf

_SIX_LAYERS = {"num_hidden_layers": 6, "layer_types": None}
# The converter drops or refuses what these replace.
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
    "qwen3_moe": {"norm_topk_prob": True, "mlp_only_layers": []},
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
    "lfm2": {"conv_bias": False},
    "gpt2": {"scale_attn_by_inverse_layer_idx": False, "n_ctx": 400},
}
VARIANTS = list(_CHANGES)


def random_model(variant, **changes):
    family, sizes = checkpoints.VARIANTS[variant]
    return checkpoints.random_model(family, sizes | _CHANGES[variant] | changes)


_YARN = {
    "rope.freq_base": 500.0,
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 6.25,
    "rope.scaling.original_context_length": 64,
}
_GRANITE = {"attention.scale": 0.2, "embedding_scale": 3.0, "residual_scale": 0.6, "logit_scale": 1.5}
_QWEN_EXPERTS = {"expert_count": 19, "expert_used_count": 3, "expert_feed_forward_length": 67}
_QWEN3_5 = {
    "ssm.conv_kernel": 4,
    "ssm.state_size": 13,
    "ssm.group_count": 3,
    "ssm.time_step_rank": 6,
    "ssm.inner_size": 222,
    "attention.recurrent_layers": [True, False, True],
    "rope.dimension_count": 6,
    "rope.dimension_sections": [11, 11, 10, 0],
}
_WINDOW = {"attention.sliding_window": 21}
_GEMMA4 = _WINDOW | {
    "feed_forward_length": [137, 137, 137, 274, 274],
    "attention.head_count_kv": [3, 3, 1, 3, 1],
    "attention.key_length": 24,
    "attention.key_length_swa": 10,
    "attention.shared_kv_layers": 2,
    "attention.sliding_window_pattern": [True, True, False, True, False],
    "embedding_length_per_layer_input": 19,
    "final_logit_softcapping": 3.0,
    "rope.freq_base": 1e6,
}
_GLM = {
    "rope.dimension_count": 10,
    "expert_count": 12,
    "expert_used_count": 3,
    "expert_group_count": 4,
    "expert_group_used_count": 2,
    "expert_feed_forward_length": 67,
    "expert_shared_count": 2,
    "expert_gating_func": 2,
    "expert_weights_scale": 1.5,
    "expert_weights_norm": True,
    "leading_dense_block_count": 1,
}
_PHI3 = {
    "attention.sliding_window": 37,
    "rope.dimension_count": 6,
    "rope.scaling.attn_factor": 1.2002678,
    "rope.scaling.original_context_length": 64,
}
# Each variant's architecture, and its keys beside those that all have.
_METADATA = {
    "llama": ("llama", {}),
    "llama3": ("llama", {}),
    "llama-yarn": ("llama", _YARN),
    "mistral": ("llama", {}),
    "mixtral": ("llama", {"expert_count": 5, "expert_used_count": 2}),
    "ministral3": (
        "mistral3",
        _YARN | {"rope.scaling.yarn_log_multiplier": 0.5, "attention.temperature_scale": 0.7},
    ),
    "smollm3": ("smollm3", {"attention.rope_pattern": [True, False, True]}),
    "granite": ("granite", _GRANITE),
    "granitemoe": ("granitemoe", _GRANITE | {"expert_count": 7, "expert_used_count": 3}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": ("qwen3moe", _QWEN_EXPERTS),
    "qwen3_5": ("qwen35", _QWEN3_5),
    "qwen3_5_moe": ("qwen35moe", _QWEN3_5 | _QWEN_EXPERTS | {"expert_shared_feed_forward_length": 71}),
    "phi3": ("phi3", _PHI3),
    "olmo3": (
        "olmo2",
        _YARN
        | _WINDOW
        | {"rope.freq_base_swa": 300.0, "attention.sliding_window_pattern": [True, False, True]},
    ),
    "gemma3": ("gemma3", _YARN | _WINDOW | {"rope.freq_base_swa": 300.0, "final_logit_softcapping": 3.0}),
    "gemma4": ("gemma4", _GEMMA4),
    "gemma4-moe": ("gemma4", _GEMMA4 | _QWEN_EXPERTS | {"expert_count": 7}),
    "gemma4-unified": ("gemma4", _GEMMA4 | {"embedding_length_per_layer_input": 0}),
    "glm4_moe": ("glm4moe", _GLM),
    "gpt_oss": (
        "gpt-oss",
        _YARN | _WINDOW | {"expert_count": 5, "expert_used_count": 2, "expert_feed_forward_length": 137},
    ),
    "lfm2": (
        "lfm2",
        {"attention.head_count_kv": [0, 3, 0], "shortconv.l_cache": 3, "feed_forward_length": 134},
    ),
    "gpt2": ("gpt2", {"attention.layer_norm_epsilon": 1e-5}),
}
# Into names that the package's table knows, or else the file's own.
_RENAMES = {
    r"(sinks|layer_scalar)$": r"\1.weight",
    r"e_score_correction_bias": "e_score_correction.bias",
    r"dt_bias": "dt_proj.bias",
    r"(mlp\.|block_sparse_moe\.)?experts\.(\w+_proj)$": r"mlp.experts.\2.weight",
    r"_proj_bias$": "_proj.bias",
    r"block_sparse_moe\.router\.weight": "mlp.gate.weight",
    r"^model\.layers\.(\d+)\.router\.scale": r"blk.\1.ffn_gate_inp.scale",
    r"^model\.layers\.(\d+)\.router\.per_expert_scale": r"blk.\1.ffn_down_exps.scale",
}


def write_variant(path, variant):
    """In F32. Gives the model as Transformers has it."""
    model = random_model(variant)
    config, (architecture, own_keys) = model.config.to_dict(), _METADATA[variant]
    keys = {
        "block_count": model.config.num_hidden_layers,
        "context_length": model.config.max_position_embeddings,
        "embedding_length": model.config.hidden_size,
        "feed_forward_length": config.get("intermediate_size"),
        "attention.head_count": model.config.num_attention_heads,
        "attention.head_count_kv": config.get("num_key_value_heads"),
        "attention.key_length": config.get("head_dim"),
        "attention.layer_norm_rms_epsilon": config.get("rms_norm_eps", config.get("norm_eps")),
        "rope.freq_base": config.get("rope_parameters", {}).get("rope_theta"),
    }
    metadata = {f"{architecture}.{key}": value for key, value in (keys | own_keys).items()}
    tensors = {name: tensor.numpy() for name, tensor in _tensors(model, architecture)}
    write_gguf(path, architecture, metadata | tokenizer_metadata(config["vocab_size"]), tensors)
    return model


def _tensors(model, architecture):
    config = model.config
    known = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known[architecture], config.num_hidden_layers)
    yield from _rope_tensors(model, architecture)
    for name, tensor in model.state_dict().items():
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
        for part, values in _converted(name, tensor, config, architecture):
            yield part if part.startswith("blk.") else names.get_name(part, (".weight", ".bias")), values


def _rope_tensors(model, architecture):
    rope = getattr(model.config, "rope_parameters", {})
    if rope.get("rope_type") == "llama3":
        scaled = model.model.rotary_emb.inv_freq
        yield "rope_freqs.weight", rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled)) / scaled
    elif architecture == "gemma4":
        yield "rope_freqs.weight", torch.tensor([1.0] * 3 + [1e30] * 9)
    elif architecture == "phi3":
        for kind in ("long", "short"):
            yield f"rope_factors_{kind}.weight", torch.tensor(rope[f"{kind}_factor"])


def _converted(name, tensor, config, architecture):
    is_llama_like = architecture in ("llama", "mistral3", "smollm3", "granite", "granitemoe")
    if is_llama_like and (match := re.search(r"\.([qk])_proj", name)):
        num_heads = config.num_attention_heads if match[1] == "q" else config.num_key_value_heads
        tensor = _swap_blocks(tensor, num_heads, 2, -1)
    elif "linear_attn" in name:
        tensor = _delta_net_tensor(name, tensor, config)
    elif name.endswith("norm.weight") and architecture in ("gemma3", "qwen35", "qwen35moe"):
        tensor = tensor + 1
    elif re.search(r"\.c_\w+\.weight", name) or (architecture == "gpt-oss" and tensor.dim() == 3):
        tensor = tensor.mT
    elif "conv.conv" in name:
        tensor = tensor[:, 0]
    if "experts.gate_up_proj" not in name or architecture == "gemma4":
        return [(name, tensor)]
    halves = (tensor[:, ::2], tensor[:, 1::2]) if architecture == "gpt-oss" else tensor.chunk(2, 1)
    return zip((name.replace("gate_up", "gate"), name.replace("gate_up", "up")), halves, strict=True)


def _delta_net_tensor(name, tensor, config):
    def tiled(values):
        num_key_heads = config.linear_num_key_heads
        return _swap_blocks(values, 1, num_key_heads, config.linear_num_value_heads // num_key_heads)

    if name.endswith("norm.weight"):
        return tensor
    if "out_proj" in name:
        return tiled(tensor.T).T
    if "in_proj_qkv" in name or "conv1d" in name:
        qk_width = 2 * config.linear_num_key_heads * config.linear_key_head_dim
        return torch.cat([tensor[:qk_width], tiled(tensor[qk_width:])]).squeeze()
    return tiled(-tensor.exp() if "A_log" in name else tensor)


def _swap_blocks(tensor, *sizes):
    """Views the rows as `sizes`, and swaps the last two."""
    num_per_block = 1 if -1 in sizes else -1
    return tensor.unflatten(0, (*sizes, num_per_block)).transpose(1, 2).flatten(0, 3)
