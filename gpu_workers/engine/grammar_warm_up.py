"""Has llguidance index the vocabulary at start-up.

That takes a good part of a second and holds the GIL, so on any thread it would later stop every stream.
"""

import logging

from gpu_workers.engine.grammar import CompileGrammar
from tokenline.runtime.model_files import ModelFiles

logger = logging.getLogger(__name__)


def warm_up_grammars(files: ModelFiles, compile_grammar: CompileGrammar) -> None:
    eos = _grammar_eos(files)
    if eos is None:
        return
    try:
        compile_grammar('start: "a"', eos)
    except (OSError, ValueError) as error:
        # The tokenizer stage refuses such a model's grammars, and all else works without them.
        logger.info("llguidance cannot read this tokenizer: %s", error)


def _grammar_eos(files: ModelFiles) -> int | None:
    """The token that the tokenizer stage ends grammars with: the tokenizer's EOS, or the model's last."""
    tokenizer_config = files.read_json("tokenizer_config.json")
    text = tokenizer_config.get("eos_token") or files.read_json("special_tokens_map.json").get("eos_token")
    if isinstance(text, dict):
        text = text.get("content")
    for token in files.read_json("tokenizer.json").get("added_tokens", ()):
        if token["content"] == text:
            return int(token["id"])
    for token_id, token in tokenizer_config.get("added_tokens_decoder", {}).items():
        if token.get("content") == text:
            return int(token_id)
    sections = files.read_json("generation_config.json"), files.config, files.config.get("text_config") or {}
    configured = next((one["eos_token_id"] for one in sections if one.get("eos_token_id") is not None), None)
    candidates = configured if isinstance(configured, list) else [configured]
    return candidates[-1] if candidates else None
