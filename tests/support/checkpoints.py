"""Small random checkpoints, with sizes that fit no tile, vector or rank count."""

import json
from copy import deepcopy

import torch
import transformers
from tokenizers import Tokenizer, processors

from tests.support.small_tokenizers import sentencepiece_tokenizer
from tokenline.runtime.model_files import ModelFiles

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
CAT, FULL_STOP, EOS = 3797, 13, 50256
# The chat model gives NaN logits from this token on.
BROKEN_TOKEN = 50000

_LLAMA_LIKE = {
    "vocab_size": 311,
    "hidden_size": 90,
    "intermediate_size": 137,
    "num_hidden_layers": 3,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 400,
}
ONE_LAYER = _LLAMA_LIKE | {
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
}
_GPT_LIKE = {"vocab_size": 311, "n_embd": 110, "n_head": 5, "n_layer": 2, "n_positions": 400, "n_inner": 201}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 6.25, "original_max_position_embeddings": 64}
_ROPE_BY_LAYER_TYPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
    "full_attention": _YARN,
}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_ALTERNATING = {"layer_types": [_SLIDING, _FULL, _SLIDING], "sliding_window": 21}
_GRANITE = _LLAMA_LIKE | {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
    "tie_word_embeddings": True,
}
_GEMMA = _LLAMA_LIKE | _ALTERNATING | {"head_dim": 22, "final_logit_softcapping": 3.0}
_GEMMA4 = _GEMMA | {
    "num_hidden_layers": 5,
    "layer_types": [_SLIDING, _SLIDING, _FULL, _SLIDING, _FULL],
    "head_dim": 10,
    "global_head_dim": 24,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "vocab_size_per_layer_input": 311,
    "hidden_size_per_layer_input": 19,
}
_QWEN_EXPERTS = {"num_experts": 19, "num_experts_per_tok": 3, "moe_intermediate_size": 67}
_QWEN3_5 = {name: size for name, size in _LLAMA_LIKE.items() if name != "intermediate_size"} | {
    "layer_types": ["linear_attention", _FULL, "linear_attention"],
    "head_dim": 24,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 13,
    "linear_value_head_dim": 37,
}


def _longrope(num_pairs):
    return {
        "rope_type": "longrope",
        "rope_theta": 500.0,
        "original_max_position_embeddings": 64,
        "short_factor": [1 + pair / 4 for pair in range(num_pairs)],
        "long_factor": [2.0 + pair for pair in range(num_pairs)],
    }


VARIANTS = {
    "llama": ("llama", _LLAMA_LIKE | {"attention_bias": True, "mlp_bias": True}),
    "llama3": (
        "llama",
        _LLAMA_LIKE | {"head_dim": 72, "rope_parameters": _LLAMA3_ROPE, "tie_word_embeddings": True},
    ),
    "mistral": ("mistral", _LLAMA_LIKE | {"sliding_window": 21}),
    "qwen2": (
        "qwen2",
        _LLAMA_LIKE | {"use_sliding_window": True, "sliding_window": 35, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", _LLAMA_LIKE | {"head_dim": 22, "num_key_value_heads": 1}),
    "gpt2": ("gpt2", _GPT_LIKE | {"scale_attn_by_inverse_layer_idx": True}),
    "gptj": ("gptj", _GPT_LIKE | {"rotary_dim": 10}),
    "llama-yarn": ("llama", _LLAMA_LIKE | {"rope_parameters": _YARN}),
    "qwen2-longrope": ("qwen2", _LLAMA_LIKE | {"rope_parameters": _longrope(5)}),
    "ministral": ("ministral", _LLAMA_LIKE | _ALTERNATING | {"head_dim": 10}),
    "smollm3": (
        "smollm3",
        _LLAMA_LIKE | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 21},
    ),
    "granite": ("granite", _GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "phi3": (
        "phi3",
        _LLAMA_LIKE
        | {"sliding_window": 37, "original_max_position_embeddings": 64}
        | {"rope_parameters": _longrope(3) | {"partial_rotary_factor": 0.6}},
    ),
    "olmo3": ("olmo3", _LLAMA_LIKE | _ALTERNATING | {"rope_parameters": _ROPE_BY_LAYER_TYPE}),
    "ministral3": (
        "ministral3",
        _LLAMA_LIKE
        | {"head_dim": 22}
        | {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.7, "mscale": 1.0, "mscale_all_dim": 0.5}},
    ),
    "gemma3": ("gemma3_text", _GEMMA | {"query_pre_attn_scalar": 30, "rope_parameters": _ROPE_BY_LAYER_TYPE}),
    "gemma4": ("gemma4_text", _GEMMA4),
    "gemma4-moe": (
        "gemma4_text",
        _GEMMA4
        | {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 67},
    ),
    "gemma4-unified": (
        "gemma4_unified_text",
        {name: size for name, size in _GEMMA4.items() if not name.endswith("per_layer_input")},
    ),
    "mixtral": ("mixtral", _LLAMA_LIKE | {"num_local_experts": 5, "sliding_window": 21}),
    "qwen3_moe": ("qwen3_moe", _LLAMA_LIKE | _QWEN_EXPERTS | {"head_dim": 22, "mlp_only_layers": [1]}),
    "granitemoe": ("granitemoe", _GRANITE | {"num_local_experts": 7, "num_experts_per_tok": 3}),
    "glm4_moe": (
        "glm4_moe",
        _LLAMA_LIKE
        | {"head_dim": 20, "attention_bias": True, "use_qk_norm": True, "moe_intermediate_size": 67}
        | {"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2}
        | {"n_shared_experts": 2, "routed_scaling_factor": 1.5},
    ),
    "gpt_oss": (
        "gpt_oss",
        _LLAMA_LIKE
        | {"head_dim": 22, "sliding_window": 21, "rope_parameters": _YARN | {"truncate": False}}
        | {"num_local_experts": 5, "num_experts_per_tok": 2, "swiglu_limit": 1.0},
    ),
    "qwen3_5": ("qwen3_5_text", _QWEN3_5 | {"intermediate_size": 137}),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN3_5 | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 71}),
    "lfm2": ("lfm2", _LLAMA_LIKE | {"full_attn_idxs": [1], "conv_bias": True, "block_multiple_of": 67}),
}

# For Triton's interpreter, which is slow: between them they have windows, experts and recurrent states.
SMALLEST = {
    "mistral": ("mistral", ONE_LAYER | {"sliding_window": 21}),
    "gpt_oss": ("gpt_oss", VARIANTS["gpt_oss"][1] | ONE_LAYER | {"num_hidden_layers": 2}),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        VARIANTS["qwen3_5_moe"][1]
        | {name: size for name, size in ONE_LAYER.items() if name != "intermediate_size"}
        | {"num_hidden_layers": 2, "layer_types": ["linear_attention", _FULL], "num_experts": 3}
        | {"num_experts_per_tok": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 2},
    ),
}


def random_model(family, sizes):
    """Weights are exact in bf16, and no norm or bias is left at its neutral value."""
    torch.manual_seed(0)
    return randomize(transformers.AutoModelForCausalLM.from_config(small_config(family, sizes)))


def small_config(family, sizes):
    special_tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    return transformers.AutoConfig.for_model(family, **deepcopy(special_tokens | sizes))


def randomize(model):
    stored_buffers = [(name, buffer) for name, buffer in model.named_buffers() if name in model.state_dict()]
    with torch.no_grad():
        for name, tensor in [*model.named_parameters(), *stored_buffers]:
            is_scale = tensor.dim() == 1 and name.endswith(("weight", "scale", "scalar"))
            # A norm that begins at zero adds the one itself.
            mean = float(is_scale and tensor.any())
            tensor.copy_((torch.randn_like(tensor) * 0.1 + mean).bfloat16())
            if name.endswith("linear_attn.A_log"):
                # Some heads then remember for a few tokens, and some for hundreds.
                tensor.sub_(torch.linspace(0, 5, len(tensor))).copy_(tensor.bfloat16())
    # Its grouped matmul needs aligned sizes.
    model.set_experts_implementation("eager")
    return model.eval()


def save(folder, model, **options):
    model.save_pretrained(folder, **options)
    sentencepiece_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def variant(folder, name):
    model = random_model(*VARIANTS[name])
    save(folder, model)
    return model


def chat_model(folder):
    """gpt2's vocabulary on a tiny Llama. Tokenizer and template each add a BOS, and "." is an EOS."""
    sizes = _LLAMA_LIKE | {"vocab_size": 50257, "num_hidden_layers": 2, "max_position_embeddings": 32768}
    model = random_model("llama", sizes | {"bos_token_id": EOS, "eos_token_id": EOS})
    with torch.no_grad():
        model.model.embed_tokens.weight[BROKEN_TOKEN] = torch.nan
        # So that it is never picked by chance.
        model.lm_head.weight[BROKEN_TOKEN] = 0
        model.lm_head.weight *= 8
    model.generation_config.eos_token_id = [EOS, FULL_STOP]
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer = Tokenizer.from_file(str(ModelFiles(GPT2).folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", EOS)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|endoftext|>",
        "eos_token": "<|endoftext|>",
        "chat_template": "{{ bos_token }}{% for m in messages %}"
        "{% if m.role == 'system' and not loop.first %}"
        "{{ raise_exception('system must be first') }}{% endif %}"
        "{{ m.role }}: {{ m.content }}\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
