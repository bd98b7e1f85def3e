"""Small random checkpoints, with sizes that fit no tile, vector or rank count."""

import json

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
}


def random_model(family, sizes):
    """Weights are exact in bf16, and no norm or bias is left at its neutral value."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **{"bos_token_id": 1, "eos_token_id": 2, **sizes})
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_scale = parameter.dim() == 1 and name.endswith("weight")
            parameter.copy_((torch.randn_like(parameter) * 0.1 + is_scale).bfloat16())
    return model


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
