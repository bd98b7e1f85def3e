"""A job's biases, bans and stops, indexed once for all of its sequences."""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

from gpu_workers.engine.word_index import WordIndex
from tokenline.protocol.request import SamplingParams

if TYPE_CHECKING:
    from gpu_workers.engine.sequence import Sequence

LogitBias = tuple[tuple[int, float], ...]

# What sampling costs, in entries of `logit_bias`.
_HISTORY_TOKENS_PER_ENTRY = 8
_ENTRIES_PER_BEAM_CANDIDATE = 4


class TokenRules:
    def __init__(self, sampling: SamplingParams) -> None:
        self._sampling = sampling
        self._stop_token_ids = frozenset(sampling.stop_token_ids)
        self.has_bias = bool(sampling.logit_bias or sampling.min_tokens or sampling.banned_sequences)
        self.has_penalty = sampling.has_penalty
        self.num_beam_candidates = 0
        if sampling.beam_width > 1:
            # Enough that the search has a full set of beams even if every stop token is among them.
            num_needed = sampling.beam_width + len(sampling.stop_token_ids)
            self.num_beam_candidates = max(num_needed, sampling.top_logprobs or 0)
        # Of the last row, as the best guess for the next.
        self._num_bias_entries = len(sampling.logit_bias)

    def logit_bias(self, sequence: "Sequence") -> LogitBias:
        """The request's own, and a ban on each token that would end it early or complete a bad word."""
        sampling = self._sampling
        bias = sampling.logit_bias
        if len(sequence.output_ids) < sampling.min_tokens:
            bias += self._stop_token_bans
        if sampling.banned_sequences:
            bias += self._single_token_bans
            if banned := self._bad_words.completions(sequence.last_tokens(self._bad_words.max_stem_tokens)):
                bias += _bans(banned)
        self._num_bias_entries = len(bias)
        return bias

    def finish_reason(self, sequence: "Sequence", next_token: int) -> str | None:
        """Why the sequence would end if this token came next."""
        if next_token in self._stop_token_ids:
            return "stop"
        num_output_tokens = len(sequence.output_ids)
        if self._sampling.stop_sequences:
            recent_output = sequence.last_tokens(min(self._stop_words.max_stem_tokens, num_output_tokens))
            if next_token in self._stop_words.completions(recent_output):
                return "stop"
        return "length" if num_output_tokens + 1 >= sequence.max_tokens else None

    def sampling_cost(self, sequence: "Sequence") -> int:
        """Of the sequence's next row, beyond what every row costs, in entries of `logit_bias`."""
        history_cost = sequence.num_tokens // _HISTORY_TOKENS_PER_ENTRY if self.has_penalty else 0
        return self._num_bias_entries + history_cost + self.num_beam_candidates * _ENTRIES_PER_BEAM_CANDIDATE

    @cached_property
    def _stop_token_bans(self) -> LogitBias:
        return _bans(self._sampling.stop_token_ids)

    @cached_property
    def _single_token_bans(self) -> LogitBias:
        return _bans(word[0] for word in self._sampling.banned_sequences if len(word) == 1)

    @cached_property
    def _bad_words(self) -> WordIndex:
        return WordIndex([word for word in self._sampling.banned_sequences if len(word) > 1])

    @cached_property
    def _stop_words(self) -> WordIndex:
        return WordIndex(self._sampling.stop_sequences)


def _bans(token_ids: Iterable[int]) -> LogitBias:
    return tuple([(token, -math.inf) for token in token_ids])
