"""One run of tokens, as the scheduler tracks it."""

from array import array
from collections import abc
from copy import copy
from hashlib import blake2b
from typing import NamedTuple

from gpu_workers.kv_cache.spec import BLOCK_SIZE
from tokenline.protocol.request import SamplingParams
from tokenline.runtime.grammars import Matcher


class SchedulingKey(NamedTuple):
    """The lower key runs first, and is pre-empted last."""

    priority: int
    arrival: int
    # Orders the beams of one search, which share an arrival.
    fork: int = 0


class Sequence:
    def __init__(
        self,
        *,
        attempt: str,
        seq_group: int,
        prompt: abc.Sequence[int],
        logged_tokens: abc.Sequence[int],
        max_tokens: int,
        sampling: SamplingParams,
        rng_stream: int,
        grammar: Matcher | None,
        cache_salt: str,
    ) -> None:
        """`logged_tokens` are what earlier attempts reported. With `echo`, they begin with the prompt."""
        self.attempt = attempt
        self.seq_group = seq_group
        self.token_ids = array("i", prompt)
        self.num_prompt_tokens = len(prompt)
        # With `echo`: prompt tokens that have yet to be reported with their logprobs.
        self.num_unscored_tokens = max(0, len(prompt) - len(logged_tokens)) if sampling.echo else 0
        self.max_tokens = max_tokens
        self.sampling = sampling
        # Which of the seed's random streams it samples from.
        self.rng_stream = rng_stream
        self.grammar = grammar
        self.scheduling_key = SchedulingKey(0, 0)
        self.block_table = array("i")
        # Tokens whose keys and values are in the cache, or will be once the scheduled step has run.
        self.num_computed_tokens = 0
        # Rises when its draft tokens are rejected, so that the proposer needs a longer match.
        self.draft_backoff = 0
        self._block_hashes: list[bytes] = []
        self._salt_hash = blake2b(cache_salt.encode(), digest_size=16).digest()
        self.append_tokens(list(logged_tokens[len(prompt) :] if sampling.echo else logged_tokens))

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids) - self.num_prompt_tokens

    @property
    def num_uncomputed_tokens(self) -> int:
        return len(self.token_ids) - self.num_computed_tokens

    @property
    def first_logits_position(self) -> int:
        """The first position whose logits are still needed."""
        return max(0, len(self.token_ids) - self.num_unscored_tokens - 1)

    @property
    def can_speculate(self) -> bool:
        return not (self.grammar or self.num_unscored_tokens or self.sampling.beam_width > 1)

    def block_hash(self, index: int) -> bytes:
        """Covers the cache salt, and all tokens up to the end of this full block."""
        while len(self._block_hashes) <= index:
            start = len(self._block_hashes) * BLOCK_SIZE
            parent_hash = self._block_hashes[-1] if self._block_hashes else self._salt_hash
            content = self.token_ids[start : start + BLOCK_SIZE].tobytes()
            self._block_hashes.append(blake2b(parent_hash + content, digest_size=16).digest())
        return self._block_hashes[index]

    def append_tokens(self, token_ids: list[int]) -> None:
        self.token_ids.extend(token_ids)
        if self.grammar and token_ids:
            self.grammar.consume_tokens(token_ids)

    def finish_reason(self, next_token: int) -> str | None:
        """Why the sequence would end if this token came next."""
        if next_token in self.sampling.stop_token_ids:
            return "stop"
        for *leading, last in self.sampling.stop_sequences:
            start = len(self.token_ids) - len(leading)
            within_output = start >= self.num_prompt_tokens
            if last == next_token and within_output and self.token_ids[start:].tolist() == leading:
                return "stop"
        return "length" if self.num_output_tokens + 1 >= self.max_tokens else None

    def clone(self) -> "Sequence":
        """The same tokens, with no blocks and no place in the scheduler yet."""
        clone = copy(self)
        clone.token_ids = self.token_ids[:]
        clone.block_table = array("i")
        clone.num_computed_tokens = 0
        clone.grammar = self.grammar and self.grammar.deep_copy()
        clone._block_hashes = self._block_hashes[:]
        return clone
