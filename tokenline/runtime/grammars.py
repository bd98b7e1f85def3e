"""llguidance on one model's vocabulary: compiles a grammar, and follows one token by token."""

import json
import threading
from collections.abc import Mapping
from typing import Any, Protocol, Self

from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.tokenizer_files import read_tokenizer

# The most work that llguidance may count for one mask. Its defaults are too low for an `anyOf` of 1,000.
_MASK_LIMITS = {"max_items_in_row": 10_000, "step_max_items": 200_000, "step_lexer_fuel": 1_000_000}
# A grammar is accepted on a sample of its masks, so those must leave room for the ones that were not tried.
_TRIAL_LIMITS = {name: limit // 2 for name, limit in _MASK_LIMITS.items()}


class Matcher(Protocol):
    def compute_bitmask(self) -> bytes: ...

    def consume_tokens(self, sampled_tokens: list[int]) -> bool: ...

    def get_error(self) -> str: ...

    def deep_copy(self) -> Self: ...


class TrialMatcher(Matcher, Protocol):
    def compute_ff_bytes(self) -> bytes: ...

    def compute_ff_tokens(self) -> list[int]: ...

    def try_consume_tokens(self, tokens: list[int]) -> int: ...

    def is_stopped(self) -> bool: ...


class Grammars:
    """Any thread may use this. Compiling a grammar releases the GIL."""

    def __init__(self, files: ModelFiles, vocab_size: int) -> None:
        self._files = files
        self._vocab_size = vocab_size
        self._tokenizers_by_eos: dict[int, Any] = {}
        self._lock = threading.Lock()

    def load_vocabulary(self, eos: int) -> None:
        """Does now what the first matcher would, which holds the GIL for a good part of a second.

        Raises ValueError for a tokenizer that llguidance cannot read.
        """
        # Not at the top, since the engine must run where only PyTorch and Transformers are installed.
        from llguidance import LLTokenizer

        with self._lock:
            if eos in self._tokenizers_by_eos:
                return
            tokenizer_json = self._tokenizer_json()
            tokenizer = LLTokenizer(tokenizer_json, eos_token=eos)
            if tokenizer.vocab_size < self._vocab_size:
                tokenizer = LLTokenizer(tokenizer_json, self._vocab_size, eos)
            self._tokenizers_by_eos[eos] = tokenizer

    def special_tokens(self, eos: int, vocabulary: Mapping[str, int]) -> dict[str, int]:
        """Those that a grammar must name by id, as llguidance never takes them for text.

        They include added tokens such as `<think>`. Raises as `load_vocabulary` does.
        """
        self.load_vocabulary(eos)
        is_special = self._tokenizers_by_eos[eos].is_special_token
        return {
            text: token
            for text, token in vocabulary.items()
            if token < self._vocab_size and is_special(token)
        }

    def matcher(self, grammar: str, eos: int) -> Matcher:
        """Never raises for a bad grammar: the matcher then has an error."""
        return self._compile(grammar, eos, _MASK_LIMITS)

    def trial_matcher(self, grammar: str, eos: int) -> TrialMatcher:
        """The same masks under tighter limits, for deciding whether to accept a grammar."""
        return self._compile(grammar, eos, _TRIAL_LIMITS)

    def _tokenizer_json(self) -> str:
        tokenizer = read_tokenizer(self._files.tokenizer_folder / "tokenizer.json")
        text: str = tokenizer.to_str()
        if max(tokenizer.get_added_tokens_decoder(), default=0) < self._vocab_size:
            return text
        # A grammar could otherwise force a token that the model has no logit for.
        content = json.loads(text)
        added = [token for token in content["added_tokens"] if token["id"] < self._vocab_size]
        return json.dumps(content | {"added_tokens": added})

    def _compile(self, grammar: str, eos: int, mask_limits: dict[str, Any]) -> TrialMatcher:
        from llguidance import LLMatcher, LLParserLimits

        self.load_vocabulary(eos)
        # Terse errors, since the full ones quote what has been generated.
        limits = LLParserLimits(verbose_errors=False, **mask_limits)
        return LLMatcher(self._tokenizers_by_eos[eos], grammar, log_level=0, limits=limits)
