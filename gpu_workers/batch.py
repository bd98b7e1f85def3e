"""A step's plan as flat data: all that a back end needs to run the model and sample."""

import math
from array import array
from dataclasses import dataclass, field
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


class Draw(NamedTuple):
    """How to pick a token from one row of logits.

    Biases come first, then the penalties, temperature, top-k, top-p and min-p. The token is the
    one at `uniform` of the way through what remains, in order of id. Ties go to the lower id.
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


# A token, its logprob and the top alternatives, all from the logits as the model gave them.
# The token is NO_TOKEN when a logit is not finite or every token is banned.
Pick = tuple[int, float, list[tuple[int, float]]]
NO_TOKEN = -1


def uniform(seed: int, stream: int, position: int) -> float:
    """A number in [0, 1) that depends on nothing else: SplitMix64's finaliser over each in turn."""
    state = 0
    for value in (seed, stream, position):
        state = (state + value + 0x9E3779B97F4A7C15) & _MASK
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & _MASK
        state = (state ^ state >> 27) * 0x94D049BB133111EB & _MASK
        state ^= state >> 31
    return (state >> 11) / (1 << 53)


def build_batch(plan: list[Chunk]) -> tuple[Batch, list[Draw]]:
    batch, draws = Batch(), []
    for sequence, start, end, samples in plan:
        batch.chunks.extend((len(batch.tokens), end - start, start, len(batch.block_tables)))
        batch.tokens.extend(sequence.tokens[start:end])
        batch.block_tables.extend(sequence.blocks[: blocks_for(end)])
        if samples:
            draws.append(_draw(sequence, len(batch.output_rows)))
            batch.output_rows.append(len(batch.tokens) - 1)
    return batch, draws


def _draw(sequence: Sequence, row: int) -> Draw:
    sampling = sequence.sampling
    biases = sampling.logit_bias
    if sequence.generated < sampling.min_tokens:
        biases += tuple((token, -math.inf) for token in sampling.stop_token_ids)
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
        sequence.tokens[:] if sampling.has_penalty else None,
        sequence.prompt_length,
    )
