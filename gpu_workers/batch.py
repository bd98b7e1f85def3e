"""A step's plan as flat data: all that a back end needs to run the model and sample."""

import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from gpu_workers.block_pool import blocks_for
from gpu_workers.scheduler import Chunk
from gpu_workers.sequence import Sequence

_MASK = (1 << 64) - 1


def _integers() -> "array[int]":
    return array("i")


@dataclass
class Batch:
    tokens: "array[int]" = field(default_factory=_integers)
    # Four numbers a chunk: first row, row count, first position, first entry in `block_tables`.
    chunks: "array[int]" = field(default_factory=_integers)
    block_tables: "array[int]" = field(default_factory=_integers)
    # The rows whose logits are wanted.
    output_rows: "array[int]" = field(default_factory=_integers)
    copies: "array[int]" = field(default_factory=_integers)

    def block_copies(self) -> Iterator[tuple[int, int]]:
        """Source and target of each block to copy, in order, before the model runs."""
        return zip(self.copies[::2], self.copies[1::2], strict=True)

    def to_bytes(self) -> bytes:
        columns = vars(self).values()
        return b"".join([array("i", map(len, columns)), *columns])

    @classmethod
    def from_bytes(cls, payload: bytes) -> "Batch":
        numbers, count = array("i", payload), len(fields(cls))
        return cls(
            *(numbers[start:end] for start, end in pairwise(accumulate(numbers[:count], initial=count)))
        )


class Draw(NamedTuple):
    """How to pick a token from one row of logits.

    Biases come first, then the penalties, temperature, top-k, top-p, min-p and typical-p. The
    token is the one at `uniform` of the way through what remains, in order of id. Ties go to
    the lower id.
    """

    row: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    uniform: float
    top_logprobs: int
    biases: tuple[tuple[int, float], ...]
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    # Prompt and output so far, when a penalty needs them.
    history: "array[int] | None"
    prompt_length: int
    # A grammar's bitmask of the tokens that may come next.
    allowed: bytes | None = None
    # Report this token, to score a prompt.
    forced: int = -1
    # For beam search, report this many alternatives, with biases and penalties applied to logprobs.
    candidates: int = 0
    typical_p: float = 1.0


# A token, its logprob and the top alternatives, all from the logits as the model gave them.
# The token is NO_TOKEN when a logit is not finite or every token is banned.
Pick = tuple[int, float, list[tuple[int, float]]]
NO_TOKEN = -1


def uniform(seed: int, stream: int, position: int) -> float:
    """A number in [0, 1) that depends on nothing else: SplitMix64's finaliser over each in turn."""
    return (_mix(_stream_state(seed, stream), position) >> 11) / (1 << 53)


@lru_cache(4096)
def _stream_state(seed: int, stream: int) -> int:
    return _mix(_mix(0, seed), stream)


def _mix(state: int, value: int) -> int:
    state = (state + value + 0x9E3779B97F4A7C15) & _MASK
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    state = (state ^ state >> 27) * 0x94D049BB133111EB & _MASK
    return state ^ state >> 31


def build_batch(plan: list[Chunk], copies: list[int]) -> tuple[Batch, list[Draw]]:
    batch, draws = Batch(copies=array("i", copies)), []
    for sequence, start, end, outputs, guesses in plan:
        first_row = len(batch.tokens)
        batch.chunks.extend((first_row, end - start + len(guesses), start, len(batch.block_tables)))
        batch.tokens.extend(sequence.tokens[start:end])
        batch.block_tables.extend(sequence.blocks[: blocks_for(end + len(guesses))])
        for position in range(end - outputs, end):
            row, known = len(batch.output_rows), position + 1 < len(sequence.tokens)
            draws.append(_scoring(sequence, row, position + 1) if known else _draw(sequence, row))
            batch.output_rows.append(first_row + position - start)
        # Each guess's row draws as it would a step later, had the guess been picked.
        for token in guesses:
            sequence.tokens.append(token)
            draws.append(_draw(sequence, len(batch.output_rows)))
            batch.output_rows.append(len(batch.tokens))
            batch.tokens.append(token)
        if guesses:
            del sequence.tokens[end:]
    return batch, draws


def _scoring(sequence: Sequence, row: int, position: int) -> Draw:
    alternatives = sequence.sampling.top_logprobs or 0
    return Draw(row, 0, 0, 1, 0, 0, alternatives, (), 1, 0, 0, None, 0, forced=sequence.tokens[position])


def _draw(sequence: Sequence, row: int) -> Draw:
    sampling, tokens = sequence.sampling, sequence.tokens
    biases = sampling.logit_bias
    if sequence.generated < sampling.min_tokens:
        biases += tuple((token, -math.inf) for token in sampling.stop_token_ids)
    if sampling.banned_sequences:
        biases += tuple(
            (banned[-1], -math.inf)
            for banned in sampling.banned_sequences
            if len(banned) == 1 or tuple(tokens[1 - len(banned) :]) == banned[:-1]
        )
    candidates = 0
    if sampling.beam_width > 1:
        # Enough that the search has a full set of beams even if every stop token is among them.
        candidates = max(sampling.beam_width + len(sampling.stop_token_ids), sampling.top_logprobs or 0)
    return Draw(
        row,
        sampling.temperature,
        sampling.top_k,
        sampling.top_p,
        sampling.min_p,
        uniform(sampling.seed, sequence.stream, sequence.generated) if sampling.temperature else 0.0,
        sampling.top_logprobs or 0,
        biases,
        sampling.repetition_penalty,
        sampling.frequency_penalty,
        sampling.presence_penalty,
        # A copy, since an array cannot grow while anything still holds a view of it.
        tokens[:] if sampling.has_penalty else None,
        sequence.prompt_length,
        sequence.matcher.compute_bitmask() if sequence.matcher else None,
        -1,
        candidates,
        sampling.typical_p,
    )
