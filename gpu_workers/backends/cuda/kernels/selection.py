"""Finds a row's best tokens without sorting it.

Probabilities are summed as integer masses, so no order of summation can change a result. A token's key is its
score and then its id, so no two are equal, and a filter is the lowest key that it keeps.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from gpu_workers.backends.cuda.kernels.arithmetic import only_if

TILE = tl.constexpr(2048)
# The likeliest token's mass.
MASS_SCALE = tl.constexpr(2.0**40)
LOWEST_KEY = tl.constexpr(-(1 << 60))
_ID_BITS = tl.constexpr(24)
_LAST_ID = tl.constexpr((1 << 24) - 1)


class Distribution(NamedTuple):
    """A row's scores, and the filters that have been applied to them so far."""

    scores: Any
    best_score: Any
    inverse_temperature: Any
    lowest_key: Any
    lowest_mass: Any
    # For typical-p, whose keys go by the distance from this score.
    expected_score: Any
    lowest_typical_key: Any


@triton.jit
def key_of(scores: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    bits = scores.to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    return (ordered.to(tl.int64) << _ID_BITS) - tokens + _LAST_ID


@triton.jit
def token_of(key: tl.tensor) -> tl.tensor:
    return (~key & _LAST_ID).to(tl.int32)


@triton.jit
def read_tile(
    scores: tl.tensor, candidates: tl.tensor, count: tl.tensor, is_listed: tl.tensor, start: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Tokens and their scores: of the list in `candidates`, or else of all `count` tokens."""
    places = start + tl.arange(0, TILE)
    tokens = tl.where(is_listed, tl.load(candidates + places, only_if(places < count, is_listed), 0), places)
    return tokens, tl.load(scores + tokens, places < count, float("-inf"))


@triton.jit
def masses_of(row: Distribution, tokens: tl.tensor, scores: tl.tensor) -> tl.tensor:
    masses = (tl.exp((scores - row.best_score) * row.inverse_temperature) * MASS_SCALE).to(tl.int64)
    is_kept = (key_of(scores, tokens) >= row.lowest_key) & (masses >= row.lowest_mass)
    is_typical = key_of(-tl.abs(scores - row.expected_score), tokens) >= row.lowest_typical_key
    return tl.where(is_kept & is_typical, masses, 0)


@triton.jit
def total_mass(row: Distribution, candidates: tl.tensor, count: tl.tensor, is_listed: tl.tensor) -> tl.tensor:
    masses = tl.zeros((TILE,), tl.int64)
    for start in range(0, count, TILE):
        tokens, scores = read_tile(row.scores, candidates, count, is_listed, start)
        masses += masses_of(row, tokens, scores)
    return tl.sum(masses)


@triton.jit
def list_candidates(row: Distribution, candidates: tl.tensor, vocab_size: tl.tensor) -> tl.tensor:
    """Lists, in order of id, the allowed tokens that reach the lowest key and mass. Returns how many."""
    tl.debug_barrier()
    count = 0
    for start in range(0, vocab_size, TILE):
        tokens = start + tl.arange(0, TILE)
        scores = tl.load(row.scores + tokens, tokens < vocab_size, float("-inf"))
        is_kept = (scores > float("-inf")) & (key_of(scores, tokens) >= row.lowest_key)
        is_kept &= masses_of(row, tokens, scores) >= row.lowest_mass
        num_kept = tl.sum(is_kept.to(tl.int32))
        if num_kept > 0:
            tl.store(candidates + count + tl.cumsum(is_kept.to(tl.int32)) - 1, tokens, is_kept)
        count += num_kept
    tl.debug_barrier()
    return count


@triton.jit
def find_cutoff(
    row: Distribution, candidates: tl.tensor, count: tl.tensor, target: tl.tensor, by: tl.constexpr
) -> tl.tensor:
    """The highest key at and above which the candidates weigh `target`; or if there is none, their lowest.

    `by` is count, mass or typicality. It bisects, and moves each bound to a key that exists.
    """
    low, high = tl.full((), LOWEST_KEY, tl.int64), tl.full((), -LOWEST_KEY, tl.int64)
    middle = low
    while low < high:
        weights = tl.zeros((TILE,), tl.int64)
        next_up, next_down = tl.full((TILE,), -LOWEST_KEY, tl.int64), tl.full((TILE,), LOWEST_KEY, tl.int64)
        for start in range(0, count, TILE):
            tokens, scores = read_tile(row.scores, candidates, count, True, start)
            keys = key_of(-tl.abs(scores - row.expected_score) if by == "typicality" else scores, tokens)
            exists = start + tl.arange(0, TILE) < count
            is_above = exists & (keys >= middle)
            weights += tl.where(is_above, 1 if by == "count" else masses_of(row, tokens, scores), 0)
            next_up = tl.where(is_above, tl.minimum(next_up, keys), next_up)
            next_down = tl.where(exists & (keys < middle), tl.maximum(next_down, keys), next_down)
        if (tl.sum(weights) >= target) | (middle == LOWEST_KEY):
            low = tl.min(next_up)
        else:
            high = tl.max(next_down)
        middle = low + (high - low + 1) // 2
    return low


@triton.jit
def scan_lanes(scores: tl.tensor, vocab_size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The best score and token among those whose ids are equal modulo TILE."""
    best_scores, best_tokens = tl.full((TILE,), float("-inf"), tl.float32), tl.arange(0, TILE)
    for start in tl.range(0, vocab_size, TILE, loop_unroll_factor=4):
        tokens = start + tl.arange(0, TILE)
        tile = tl.load(scores + tokens, tokens < vocab_size, float("-inf"))
        best_tokens = tl.where(tile > best_scores, tokens, best_tokens)
        best_scores = tl.maximum(best_scores, tile)
    return best_scores, best_tokens


@triton.jit
def list_best(
    scores: tl.tensor,
    lane_tokens: tl.tensor,
    candidates: tl.tensor,
    vocab_size: tl.tensor,
    num_wanted: tl.tensor,
) -> tl.tensor:
    """Lists a few more than the best `num_wanted`: the lanes' best show how low those can be."""
    lowest_key = tl.full((), LOWEST_KEY, tl.int64)
    num_lanes = tl.minimum(vocab_size, TILE)
    if num_wanted <= num_lanes:
        tl.debug_barrier()
        tl.store(candidates + tl.arange(0, TILE), lane_tokens, tl.arange(0, TILE) < num_lanes)
        tl.debug_barrier()
        lowest_key = find_cutoff(unweighted(scores, lowest_key), candidates, num_lanes, num_wanted, "count")
    return list_candidates(unweighted(scores, lowest_key), candidates, vocab_size)


@triton.jit
def unweighted(scores: tl.tensor, lowest_key: tl.tensor) -> Distribution:
    """For where only the order matters. Masses are then small, and all pass."""
    return Distribution(scores, 3e38, 1.0, lowest_key, 0, 0.0, LOWEST_KEY)
