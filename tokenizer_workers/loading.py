"""Loads a model's tokenizer with Transformers, and finds the token ids that its config gives."""

from typing import Any

from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerFast

from tokenline.errors import StartupError
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.tokenizer_files import fix_mistral_regex


def load_tokenizer(files: ModelFiles, trust_remote_code: bool) -> Any:
    try:
        # AutoTokenizer may pick the family's class, which keeps only the vocabulary and the merges.
        loader: Any = PreTrainedTokenizerFast if files.has_gguf_tokenizer else AutoTokenizer
        tokenizer: Any = loader.from_pretrained(files.tokenizer_folder, trust_remote_code=trust_remote_code)
        if _lost_byte_level(tokenizer, files):
            tokenizer = PreTrainedTokenizerFast.from_pretrained(files.tokenizer_folder)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise StartupError(f"Cannot load the tokenizer of {files.name}: {reason}") from error
    if isinstance(tokenizer, PreTrainedTokenizerFast):
        fix_mistral_regex(tokenizer.backend_tokenizer, files.tokenizer_folder)
    tokenizer.chat_template = tokenizer.chat_template or files.processor_chat_template()
    return tokenizer


def vocab_size(files: ModelFiles) -> int | None:
    """The number of the model's logits. Its tokenizer may have more ids, or fewer."""
    section = files.config.get("text_config") or files.config
    size: int | None = section.get("vocab_size") or _language_model_default(files, "vocab_size")
    return size


def eos_token_ids(files: ModelFiles) -> list[int]:
    sections = files.read_json("generation_config.json"), files.config, files.config.get("text_config") or {}
    given = [section["eos_token_id"] for section in sections if section.get("eos_token_id") is not None]
    configured = given[0] if given else _language_model_default(files, "eos_token_id")
    token_ids = configured if isinstance(configured, list) else [configured]
    return [token_id for token_id in token_ids if token_id is not None]


def _language_model_default(files: ModelFiles, key: str) -> Any:
    """A multimodal model's `text_config` is saved without the values that equal Transformers' defaults."""
    if "text_config" not in files.config:
        return None
    try:
        config = AutoConfig.from_pretrained(files.folder, trust_remote_code=False)
    except (OSError, ValueError):
        # Transformers does not know this model, so it has no defaults for it.
        return None
    return getattr(config.get_text_config(), key, None)


def _lost_byte_level(tokenizer: Any, files: ModelFiles) -> bool:
    """A class such as LlamaTokenizerFast keeps only the file's vocabulary, and writes a space as "▁".

    Many models name such a class for a byte-level vocabulary, which lacks that mark, so spaces are dropped.
    """
    if not isinstance(tokenizer, PreTrainedTokenizerFast):
        return False
    decoder = tokenizer.backend_tokenizer.decoder
    if decoder is not None and b'"ByteLevel"' in decoder.__getstate__():
        return False
    return "'ByteLevel'" in repr(files.read_json("tokenizer.json").get("decoder"))
