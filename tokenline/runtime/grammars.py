"""llguidance on one model's vocabulary: checks a grammar, and follows one token by token."""

from functools import cached_property
from typing import Any, Protocol, Self

from tokenline.runtime.model_files import ModelFiles


class Matcher(Protocol):
    def compute_bitmask(self) -> bytes: ...

    def consume_tokens(self, sampled_tokens: list[int]) -> bool: ...

    def get_error(self) -> str: ...

    def deep_copy(self) -> Self: ...


class Grammars:
    def __init__(self, files: ModelFiles, vocab_size: int) -> None:
        self._files = files
        self._vocab_size = vocab_size
        self._tokenizers_by_eos: dict[int, Any] = {}

    @cached_property
    def _tokenizer_json(self) -> str:
        return (self._files.folder / "tokenizer.json").read_text(encoding="utf-8")

    def matcher(self, grammar: str, eos: int) -> Matcher:
        """Never raises for a bad grammar: the matcher then has an error."""
        # Not at the top, since the engine must run where only PyTorch and Transformers are installed.
        from llguidance import LLMatcher, LLParserLimits, LLTokenizer

        if eos not in self._tokenizers_by_eos:
            # Takes a good part of a second, so only a server that is asked for grammars pays it.
            tokenizer = LLTokenizer(self._tokenizer_json, eos_token=eos)
            if tokenizer.vocab_size < self._vocab_size:
                tokenizer = LLTokenizer(self._tokenizer_json, self._vocab_size, eos)
            self._tokenizers_by_eos[eos] = tokenizer
        # Terse errors, since the full ones quote what has been generated.
        limits = LLParserLimits(verbose_errors=False)
        return LLMatcher(self._tokenizers_by_eos[eos], grammar, log_level=0, limits=limits)
