"""Finds the tokens that would complete one of many words, without looking at each word."""

from array import array
from bisect import bisect_right
from collections import abc, defaultdict
from typing import NamedTuple


class _Stem(NamedTuple):
    """All of a word but its last token."""

    # Last token first, so that the stems that a sequence ends with are prefixes of one key.
    key: bytes
    last_tokens: tuple[int, ...]
    # The longest other stem that this one ends with.
    shorter: "_Stem | None"


class WordIndex:
    """A word is a run of token ids. Sorted stems take far less time and memory to build than a trie."""

    def __init__(self, words: abc.Sequence[tuple[int, ...]]) -> None:
        self.max_stem_tokens = max(map(len, words), default=1) - 1
        last_tokens: defaultdict[bytes, list[int]] = defaultdict(list)
        for word in words:
            last_tokens[array("i", word[-2::-1]).tobytes()].append(word[-1])
        self._keys = sorted(last_tokens)
        self._stems: list[_Stem] = []
        for key in self._keys:
            shorter = _longest_match(key, self._stems[-1] if self._stems else None)
            self._stems.append(_Stem(key, tuple(last_tokens[key]), shorter))

    def completions(self, token_ids: "array[int]") -> list[int]:
        """The tokens that would end a word if they followed these, whose last `max_stem_tokens` matter."""
        key = token_ids[::-1].tobytes()
        index = bisect_right(self._keys, key)
        stem = _longest_match(key, self._stems[index - 1] if index else None)
        tokens: list[int] = []
        while stem:
            tokens += stem.last_tokens
            stem = stem.shorter
        return tokens


def _longest_match(key: bytes, stem: _Stem | None) -> _Stem | None:
    """`stem` is the last that sorts before `key`, so every prefix of `key` is also a prefix of it."""
    while stem and not key.startswith(stem.key):
        stem = stem.shorter
    return stem
