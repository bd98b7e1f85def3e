"""Makes the files that Transformers' format has beside the weights, from a GGUF header.

They depend on nothing but the header, since stages on different hosts compare their digests.
"""

import json
import logging
from typing import Any

from tokenline.errors import StartupError
from tokenline.runtime.gguf.config import config_from_gguf
from tokenline.runtime.gguf.header import GgufHeader
from tokenline.runtime.gguf.hyperparameters import shortest_decimal
from tokenline.runtime.gguf.tokenizer import adds_bos, tokenizer_json
from tokenline.runtime.gguf.vocabulary import GgufVocabulary

logger = logging.getLogger(__name__)

_OTHER_KINDS = {
    "mmproj": "a multimodal projector (mmproj)",
    "clip-vision": "a multimodal projector (mmproj)",
    "adapter": "a LoRA adapter",
    "imatrix": "an importance matrix",
}
_SAMPLING_PREFIX = "general.sampling."
_SAMPLING_NAMES = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_TOKEN_NAMES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_TEMPLATE_KEY = "tokenizer.chat_template"
# The line break is trimmed, and leaves the template's own first line at the start of a line.
_BOS_LINE = "{{ bos_token }}{# tokenizer.ggml.add_bos_token #}\n"


def small_files(header: GgufHeader, with_tokenizer: bool) -> dict[str, bytes]:
    _check_is_model(header)
    config = config_from_gguf(header)
    vocabulary = GgufVocabulary(header.metadata, header.paths[0])
    token_ids = {"bos_token_id": vocabulary.id_of("bos"), "eos_token_id": vocabulary.end_ids or None}
    files = {"config.json": config | token_ids, "generation_config.json": token_ids | _sampling(header)}
    if with_tokenizer:
        files |= tokenizer_files(vocabulary)
    return {name: json.dumps(content).encode() for name, content in files.items()}


def tokenizer_files(vocabulary: GgufVocabulary) -> dict[str, dict[str, Any]]:
    tokenizer = tokenizer_json(vocabulary)
    config: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "fix_mistral_regex": False,
    }
    added = {token["id"]: token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    # Naming an ordinary token here would make it a special one.
    config |= {
        name: added[id_] for role, name in _TOKEN_NAMES.items() if (id_ := vocabulary.id_of(role)) in added
    }
    templates = _templates(vocabulary, config.get("bos_token") if adds_bos(vocabulary) else None)
    if templates.keys() == {"default"}:
        config["chat_template"] = templates["default"]
    elif templates:
        config["chat_template"] = [
            {"name": name, "template": text} for name, text in sorted(templates.items())
        ]
    return {"tokenizer.json": tokenizer, "tokenizer_config.json": config}


def _check_is_model(header: GgufHeader) -> None:
    metadata = header.metadata
    kind = "mmproj" if metadata.get("general.architecture") == "clip" else str(metadata.get("general.type"))
    if kind in _OTHER_KINDS:
        raise StartupError(f"{header.paths[0]} is {_OTHER_KINDS[kind]}, not a language model.")
    if not header.tensors:
        raise StartupError(f"{header.paths[0]} has no tensors.")


def _sampling(header: GgufHeader) -> dict[str, Any]:
    defaults = {}
    for key, value in header.metadata.items():
        if not key.startswith(_SAMPLING_PREFIX):
            continue
        if name := _SAMPLING_NAMES.get(key.removeprefix(_SAMPLING_PREFIX)):
            # The file has 0.6 as a float32, which is 0.60000002.
            defaults[name] = shortest_decimal(value) if isinstance(value, float) else value
        else:
            logger.warning("`%s` in %s has no effect.", key, header.paths[0].name)
    return defaults


def _templates(vocabulary: GgufVocabulary, bos: str | None) -> dict[str, str]:
    """llama.cpp starts a chat with the BOS itself, so some exporters take it out of the template."""
    templates = {}
    for key, text in vocabulary.metadata.items():
        if key == _TEMPLATE_KEY or key.startswith(f"{_TEMPLATE_KEY}."):
            if not isinstance(text, str):
                raise vocabulary.damaged(f"`{key}` is not a string")
            lacks_bos = bos is not None and "bos_token" not in text and bos not in text
            if text:
                templates[key[len(_TEMPLATE_KEY) + 1 :] or "default"] = (
                    _BOS_LINE + text if lacks_bos else text
                )
    return templates
