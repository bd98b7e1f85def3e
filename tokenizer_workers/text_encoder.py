"""Tokenizes long text in overlapping windows, and gives the tokens that it has as a whole.

The tokenizers library needs over 100 bytes for each byte that it is given at once, and cannot be stopped.

Tokens near a window's edges may be wrong, so two windows are joined at an anchor: a token well inside both,
on which they agree. An anchor that starts a word is safe because words are tokenized separately. One in the
middle of a word is safe for BPE, where tokens are the encoding of their text if each adjacent pair is.
"""

import unicodedata
from array import array
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

from tokenizers import models
from transformers import PreTrainedTokenizerFast

from tokenizer_workers.progress import OnStep
from tokenline.errors import InvalidRequest

# Text with no anchor has to fit one window. This much always does.
MAX_UNBROKEN_BYTES = 256 << 10
_MIN_MARGIN_CHARACTERS = 256
_MARGINS_PER_WINDOW = 64
# Further into a word than any pre-tokenizer counts, as some do to group digits.
_DEEP_CHARACTERS = 32
# A tokenizer that puts a space before its input splits a run of one letter differently for each start.
_MAX_START_SHIFT = 16


class TooManyTokens(Exception):
    pass


@dataclass
class Tokens:
    ids: "array[int]" = field(default_factory=lambda: array("i"))
    # The start and the stop of each token, in characters. Empty unless asked for.
    spans: "array[int]" = field(default_factory=lambda: array("i"))


class _Anchor(NamedTuple):
    token_id: int
    span: tuple[int, int]
    starts_word: bool
    is_deep_in_word: bool


class _Window:
    """The tokens of `text[start:stop]`. Positions count from the start of the whole text."""

    def __init__(self, tokenizer: Any, text: str, start: int, stop: int) -> None:
        self.start = start
        self.stop = min(stop, len(text))
        batch = tokenizer(text[start:stop], add_special_tokens=False, verbose=False)
        self.ids: list[int] = batch["input_ids"]
        self._encoding = batch.encodings[0]

    def span(self, index: int) -> tuple[int, int]:
        start, stop = self._encoding.token_to_chars(index)
        return self.start + start, self.start + stop

    def word(self, index: int) -> int:
        word: int = self._encoding.token_to_word(index)
        return word

    def index_at(self, position: int) -> int:
        """Of the first token that starts there or later."""
        return bisect_left(range(len(self.ids)), position, key=lambda index: self.span(index)[0])

    def describe(self, index: int) -> _Anchor:
        span = self.span(index)
        word_start = bisect_left(range(index), self.word(index), key=self.word)
        depth = span[0] - self.span(word_start)[0]
        return _Anchor(self.ids[index], span, word_start == index, depth >= _DEEP_CHARACTERS)

    def find(self, anchor: _Anchor) -> int | None:
        # A space that the tokenizer has added can have a span that is out of order.
        guess = self.index_at(anchor.span[0])
        nearby = range(max(0, guess - 4), min(guess + 5, len(self.ids)))
        return next((index for index in nearby if self.describe(index) == anchor), None)


class TextEncoder:
    def __init__(self, tokenizer: Any, max_chars_per_token: int) -> None:
        self._tokenizer = tokenizer
        self._margin = max(_MIN_MARGIN_CHARACTERS, 2 * max_chars_per_token)
        self._window_size = _MARGINS_PER_WINDOW * self._margin
        self._can_use_windows = _is_plain_fast_tokenizer(tokenizer)
        self._can_join_inside_words = self._can_use_windows and _can_join_inside_words(tokenizer)

    def encode(
        self,
        text: str,
        param: str,
        on_step: OnStep,
        *,
        add_special_tokens: bool,
        max_tokens: int | None = None,
        with_spans: bool = False,
    ) -> Tokens:
        """Raises TooManyTokens as soon as it has found more than `max_tokens`."""
        if len(text) <= self._window_size or not self._can_use_windows:
            on_step(param, len(text))
            tokens = self._encode_whole(text, add_special_tokens, with_spans)
            _check_count(len(tokens.ids), max_tokens)
            return tokens
        tokens = Tokens()
        prefix, suffix = self._special_tokens() if add_special_tokens else ([], [])
        tokens.ids.extend(prefix)
        for window, first, stop in self._pieces(text, param, on_step):
            if stop is None:
                _check_count(len(tokens.ids) + len(window.ids) - first, max_tokens)
                raise InvalidRequest(
                    f"`{param}` has a word or a run of whitespace of more than {MAX_UNBROKEN_BYTES} bytes.",
                    param,
                )
            tokens.ids.extend(window.ids[first:stop])
            _check_count(len(tokens.ids) + len(suffix), max_tokens)
            if with_spans:
                tokens.spans.extend(chain.from_iterable(map(window.span, range(first, stop))))
        tokens.ids.extend(suffix)
        if with_spans:
            tokens.spans[:0] = array("i", [0, 0] * len(prefix))
            tokens.spans.extend([0, 0] * len(suffix))
        return tokens

    def _encode_whole(self, text: str, add_special_tokens: bool, with_spans: bool) -> Tokens:
        options = {"add_special_tokens": add_special_tokens, "verbose": False}
        tokens = Tokens(array("i", self._tokenizer.encode(text, **options)))
        if with_spans:
            spans = self._tokenizer(text, return_offsets_mapping=True, **options)["offset_mapping"]
            tokens.spans.extend(chain.from_iterable(spans))
        return tokens

    def _special_tokens(self) -> tuple[list[int], list[int]]:
        """Those that the tokenizer puts before a text, and after it."""
        encoding = self._tokenizer("a", add_special_tokens=True).encodings[0]
        of_text = [index for index, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        return encoding.ids[: of_text[0]], encoding.ids[of_text[-1] + 1 :]

    def _pieces(self, text: str, param: str, on_step: OnStep) -> Iterator[tuple[_Window, int, int | None]]:
        """Each window, and the range of its tokens to keep. The range has no stop if none can follow."""
        start = 0
        size = self._window_size
        anchor = None
        while True:
            on_step(param, min(size, len(text) - start))
            window = _Window(self._tokenizer, text, start, start + size)
            first = window.find(anchor) if anchor else 0
            if first is None:
                yield window, len(window.ids), None
                return
            if window.stop == len(text):
                yield window, first, len(window.ids)
                return
            index = self._last_anchor(text, window, after=first)
            next_start = None if index is None else self._start_that_agrees(text, window, index)
            if index is not None and next_start is not None:
                yield window, first, index
                anchor = window.describe(index)
                start, size = next_start, window.stop - next_start + self._window_size
            elif len(text[start : window.stop].encode()) < 2 * MAX_UNBROKEN_BYTES:
                size = min(2 * size, 2 * MAX_UNBROKEN_BYTES)
            else:
                yield window, first, None
                return
            # Or two of the largest windows could be in memory at once.
            del window

    def _last_anchor(self, text: str, window: _Window, after: int) -> int | None:
        settled = window.stop
        while settled > window.start and not _is_solid(text[settled - 1]):
            settled -= 1
        edge = settled - self._margin
        edge_index = window.index_at(edge)
        word_at_edge = window.word(min(edge_index, len(window.ids) - 1)) if window.ids else None
        for index in range(edge_index - 1, after, -1):
            word = window.word(index)
            if word == word_at_edge and not self._can_join_inside_words:
                continue
            start, stop = window.span(index)
            # Tokens that hold the bytes of one character have one start, and only the first can be found.
            if stop > edge or window.span(index - 1)[0] >= start:
                continue
            if window.word(index - 1) != word:
                return index
            is_joinable = self._can_join_inside_words and _is_solid(text[start:stop])
            if is_joinable and window.describe(index).is_deep_in_word:
                return index
        return None

    def _start_that_agrees(self, text: str, window: _Window, index: int) -> int | None:
        """Where the next window can start, so as to have the same token at this one's `index`."""
        anchor = window.describe(index)
        earlier_index = window.index_at(anchor.span[0] - self._margin) - 1
        if earlier_index < 1:
            return None
        token_start = window.span(earlier_index)[0]
        for start in range(token_start, max(window.start, token_start - _MAX_START_SHIFT), -1):
            if _Window(self._tokenizer, text, start, window.stop).find(anchor) is not None:
                return start
        return None


def _check_count(num_tokens: int, max_tokens: int | None) -> None:
    if max_tokens is not None and num_tokens > max_tokens:
        raise TooManyTokens


def _is_solid(token_text: str) -> bool:
    """How whitespace is split, and combining marks are ordered, can depend on the far end of a run."""
    return any(not character.isspace() and not unicodedata.combining(character) for character in token_text)


def _is_plain_fast_tokenizer(tokenizer: Any) -> bool:
    """One with code of its own may do anything with a text."""
    return all(
        getattr(type(tokenizer), name, None) is getattr(PreTrainedTokenizerFast, name)
        for name in ("__call__", "encode", "_encode_plus")
    )


def _can_join_inside_words(tokenizer: Any) -> bool:
    backend = tokenizer.backend_tokenizer
    # Where words are split by case, the start of a run of capitals depends on what ends it.
    splits_by_case = backend.pre_tokenizer is not None and b"p{Lu}" in backend.pre_tokenizer.__getstate__()
    return isinstance(backend.model, models.BPE) and not splits_by_case
