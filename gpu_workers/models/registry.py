"""Which family a config.json belongs to."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gpu_workers.layers.rotary import YarnScaling
from gpu_workers.models.architecture import Architecture
from gpu_workers.models.config import Config
from gpu_workers.models.families import (
    gemma3,
    gemma4,
    glm4_moe,
    gpt2,
    gpt_oss,
    gptj,
    granite,
    lfm2,
    llama,
    mistral,
    olmo3,
    phi3,
    qwen,
    qwen3_5,
    smollm3,
)
from gpu_workers.models.unread_keys import check_unread_keys
from tokenline.errors import StartupError

FAMILIES: dict[str, Callable[[Config], Architecture]] = {
    "llama": llama.describe,
    "mistral": mistral.describe,
    "ministral": mistral.describe,
    "ministral3": mistral.describe_ministral3,
    "mixtral": mistral.describe_mixtral,
    "qwen2": qwen.describe_qwen2,
    "qwen3": qwen.describe_qwen3,
    "qwen3_moe": qwen.describe_qwen3_moe,
    "qwen3_5_text": qwen3_5.describe,
    "qwen3_5_moe_text": qwen3_5.describe_moe,
    "smollm3": smollm3.describe,
    "granite": granite.describe,
    "granitemoe": granite.describe_moe,
    "phi3": phi3.describe,
    "olmo3": olmo3.describe,
    "gemma3_text": gemma3.describe,
    "gemma4_text": gemma4.describe,
    "gemma4_unified_text": gemma4.describe_unified,
    "glm4_moe": glm4_moe.describe,
    "gpt_oss": gpt_oss.describe,
    "lfm2": lfm2.describe,
    "gpt2": gpt2.describe,
    "gptj": gptj.describe,
}
# Multimodal models, of which only the language model is loaded; and its family, if the config names none.
WRAPPERS = {
    "mistral3": "mistral",
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
_WRAPPERS_THAT_TIE = ("mistral3", "gemma3", "gemma4", "gemma4_unified")


def describe(values: dict[str, Any]) -> Architecture:
    outer = config = Config(values)
    model_type = family = outer["model_type"]
    if model_type in WRAPPERS:
        config = outer.section("text_config")
        family = config.get("model_type", WRAPPERS[model_type])
    # The checkpoint's reader deals with these.
    config.ignore("quantization_config", "compression_config")
    if family not in FAMILIES:
        raise config.unsupported("model_type")
    if config.get("is_causal") is False:
        raise config.invalid("is_causal", "makes it an encoder, which cannot generate text")
    try:
        architecture = FAMILIES[family](config)
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise StartupError(f"The model's config.json has a value that makes no sense: {error}") from error
    check_unread_keys(config, family)
    # A head that the checkpoint has is used either way.
    wrapper_ties = model_type in WRAPPERS and outer.get(
        "tie_word_embeddings", model_type in _WRAPPERS_THAT_TIE
    )
    return replace(
        architecture,
        family=family,
        max_model_len=_context(architecture),
        tie_word_embeddings=architecture.tie_word_embeddings or wrapper_ties,
    )


def _context(architecture: Architecture) -> int:
    """As in vLLM, YaRN lengthens it: users add the scaling to a config and leave its other keys alone."""
    scalings = [layer.rotary.scaling for layer in architecture.attention_layers if layer.rotary]
    scaled = [int(one.original_context * one.factor) for one in scalings if isinstance(one, YarnScaling)]
    return max([architecture.max_model_len, *scaled])
