"""One run of tokens, as the scheduler tracks it."""

from array import array
from collections import abc
from copy import copy

from gpu_workers.engine.grammar import GrammarState, JobGrammar
from gpu_workers.engine.prompt import Prompt, hash_block
from gpu_workers.engine.token_rules import TokenRules
from gpu_workers.kv_cache.spec import BLOCK_SIZE
from gpu_workers.sampling.rng import stream_state
from tokenline.protocol.request import SamplingParams


class Sequence:
    def __init__(
        self,
        *,
        attempt: str,
        seq_group: int,
        prompt: Prompt,
        logged_tokens: abc.Sequence[int],
        max_tokens: int,
        sampling: SamplingParams,
        rules: TokenRules,
        rng_stream: int,
        grammar: JobGrammar | None,
        scores_prompt: bool,
    ) -> None:
        """`logged_tokens` are what earlier attempts reported. If it scores, they begin with the prompt."""
        self.attempt = attempt
        self.seq_group = seq_group
        self.prompt = prompt
        self.output_ids = array("i", logged_tokens[prompt.num_tokens :] if scores_prompt else logged_tokens)
        self.num_prompt_tokens = prompt.num_tokens
        self.num_tokens = prompt.num_tokens + len(self.output_ids)
        self.scores_prompt = scores_prompt
        # Prompt tokens that have yet to be reported with their logprobs.
        self.num_unscored_tokens = max(0, prompt.num_tokens - len(logged_tokens)) if scores_prompt else 0
        self.max_tokens = max_tokens
        self.sampling = sampling
        self.rules = rules
        # Of the one of the seed's random streams that it samples from.
        self.rng_state = stream_state(sampling.seed, rng_stream)
        self.grammar = GrammarState(grammar, self.output_ids) if grammar else None
        self.block_table = array("i")
        # The table's first blocks, which its prompt holds for it.
        self.num_borrowed_blocks = 0
        # Its part of the side cache, as the same share of the blocks.
        self.num_side_blocks = 0
        # Tokens whose keys and values are in the cache, or will be once the scheduled step has run.
        self.num_computed_tokens = 0
        # Rises when its draft tokens are rejected, so that the proposer needs a longer match.
        self.draft_backoff = 0
        # Its last token is still being sampled, and is held as a batch names such a token.
        self.has_pending_token = False
        # Its group has ended or was aborted, so rows that are still on the device are of no use.
        self.is_removed = False
        # Of the blocks after the prompt's full ones.
        self._block_hashes: list[bytes] = []

    @property
    def num_uncomputed_tokens(self) -> int:
        return self.num_tokens - self.num_computed_tokens

    @property
    def num_hashable_blocks(self) -> int:
        return (self.num_tokens - self.has_pending_token) // BLOCK_SIZE

    @property
    def first_logits_position(self) -> int:
        """The first position whose logits are still needed."""
        return max(0, self.num_tokens - self.num_unscored_tokens - 1)

    @property
    def can_sample(self) -> bool:
        """False while its grammar's mask is not ready."""
        return self.grammar is None or self.grammar.bitmask is not None

    @property
    def can_speculate(self) -> bool:
        return not (self.grammar or self.num_unscored_tokens or self.sampling.beam_width > 1)

    def tokens(self, start: int, end: int) -> "array[int]":
        """A copy of these positions, counted from the start of the prompt."""
        num_prompt_tokens = self.num_prompt_tokens
        if start >= num_prompt_tokens:
            return self.output_ids[start - num_prompt_tokens : end - num_prompt_tokens]
        return self.prompt.token_ids[start:end] + self.output_ids[: max(0, end - num_prompt_tokens)]

    def last_tokens(self, count: int) -> "array[int]":
        return self.tokens(max(0, self.num_tokens - count), self.num_tokens)

    def block_hash(self, index: int) -> bytes:
        """Covers the cache salt, and all tokens up to the end of this full block."""
        first_own = self.prompt.num_full_blocks
        if index < first_own:
            return self.prompt.prefix_hash(index + 1)
        hashes = self._block_hashes
        while first_own + len(hashes) <= index:
            start = (first_own + len(hashes)) * BLOCK_SIZE
            parent_hash = hashes[-1] if hashes else self.prompt.prefix_hash(first_own)
            hashes.append(hash_block(parent_hash, self.tokens(start, start + BLOCK_SIZE)))
        return hashes[index - first_own]

    def append_token(self, token_id: int) -> None:
        self.output_ids.append(token_id)
        self.num_tokens += 1
        if self.grammar:
            self.grammar.request_mask()

    def append_pending_token(self, sampler_index: int) -> None:
        self.output_ids.append(-1 - sampler_index)
        self.num_tokens += 1
        self.has_pending_token = True

    def drop_pending_token(self) -> None:
        self.output_ids.pop()
        self.num_tokens -= 1
        self.has_pending_token = False

    def drop_draft_tokens(self, count: int) -> None:
        del self.output_ids[-count:]
        self.num_tokens -= count

    def clone(self) -> "Sequence":
        """The same tokens, with no blocks and no place in the scheduler yet."""
        clone = copy(self)
        clone.output_ids = self.output_ids[:]
        clone.block_table = array("i")
        clone.num_borrowed_blocks = clone.num_side_blocks = clone.num_computed_tokens = 0
        clone.grammar = self.grammar and self.grammar.fork(clone.output_ids)
        clone._block_hashes = self._block_hashes[:]
        return clone
