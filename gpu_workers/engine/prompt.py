"""What the sequences that continue one prompt have in common, kept once for all of them."""

from array import array
from collections import abc
from functools import cached_property
from hashlib import blake2b

from gpu_workers.kv_cache.spec import BLOCK_SIZE


def hash_block(parent_hash: bytes, token_ids: "array[int]") -> bytes:
    return blake2b(parent_hash + token_ids.tobytes(), digest_size=16).digest()


class Prompt:
    def __init__(self, token_ids: abc.Sequence[int], cache_salt: str) -> None:
        self.num_tokens = len(token_ids)
        self.num_full_blocks = self.num_tokens // BLOCK_SIZE
        # Its leading blocks, while running sequences borrow them. They are referenced once, not once
        # for each borrower, so a sequence starts, forks and ends at a cost that ignores the prompt.
        self.blocks = array("i")
        self.num_borrowers = 0
        # How far any of its sequences has come, and how many tokens up to there none of them computed.
        self.num_prefilled_tokens = 0
        self.num_cached_tokens = 0
        self._unpacked = token_ids
        # The salt's hash, and then each block's.
        self._hashes = [blake2b(cache_salt.encode(), digest_size=16).digest()]

    @cached_property
    def token_ids(self) -> "array[int]":
        return array("i", self._unpacked)

    def count_chunk(self, start: int, end: int) -> None:
        """Takes chunks in the order in which they ran. What lies before one and no other had was cached."""
        self.num_cached_tokens += max(0, min(start, self.num_tokens) - self.num_prefilled_tokens)
        self.num_prefilled_tokens = max(self.num_prefilled_tokens, min(end, self.num_tokens))

    def prefix_hash(self, num_blocks: int) -> bytes:
        """Covers the cache salt, and the tokens of this many full blocks."""
        while len(self._hashes) <= num_blocks:
            end = len(self._hashes) * BLOCK_SIZE
            self._hashes.append(hash_block(self._hashes[-1], self.token_ids[end - BLOCK_SIZE : end]))
        return self._hashes[num_blocks]
