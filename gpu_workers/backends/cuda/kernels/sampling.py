"""The whole sampler in one kernel, with one program for each row: sampling/sampler.py defines it."""

import triton
import triton.language as tl

from gpu_workers.backends.cuda.kernels.arithmetic import only_if
from gpu_workers.backends.cuda.kernels.selection import (
    LOWEST_KEY,
    MASS_SCALE,
    TILE,
    Distribution,
    find_cutoff,
    key_of,
    list_best,
    list_candidates,
    masses_of,
    read_tile,
    scan_lanes,
    token_of,
    total_mass,
)

# A row's record is these as float64, and then those as int32. A start is an index into the same buffer.
FLOAT_FIELDS = (
    "temperature",
    "uniform",
    "top_p",
    "min_p",
    "typical_p",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
)
INTEGER_FIELDS = (
    "logits_row",
    "top_k",
    "forced_token",
    "is_beam",
    "num_listed",
    "list_start",
    "bitmask_start",
    "num_biases",
    "biases_start",
    "history_length",
    "history_start",
    "num_prompt_tokens",
)
RECORD_WORDS = 2 * len(FLOAT_FIELDS) + len(INTEGER_FIELDS)
# As int32, with the logprob's bits. A row's listed tokens and then their logprobs are at its `list_start`.
RESULT_FIELDS = ("token", "logprob", "rank")

_RECORD_WORDS = tl.constexpr(RECORD_WORDS)
_FLOAT_WORDS = tl.constexpr(2 * len(FLOAT_FIELDS))
_RESULT_WORDS = tl.constexpr(len(RESULT_FIELDS))
_LARGEST = tl.constexpr(1e30)


@triton.jit
def _log_exp_sum(logits: tl.tensor, vocab_size: tl.tensor, max_logit: tl.tensor) -> tl.tensor:
    """Of the logits less their highest. NaN if any is not finite."""
    sums = tl.zeros((TILE,), tl.float32)
    for start in tl.range(0, vocab_size, TILE, loop_unroll_factor=4):
        is_token = start + tl.arange(0, TILE) < vocab_size
        tile = tl.load(logits + start + tl.arange(0, TILE), is_token, 0.0)
        terms = tl.where(tl.abs(tile) < float("inf"), tl.exp(tile - max_logit), float("nan"))
        sums += tl.where(is_token, terms, 0.0)
    return tl.log(tl.sum(sums))


@triton.jit
def _rank(logits: tl.tensor, vocab_size: tl.tensor, token: tl.tensor) -> tl.tensor:
    own_key, counts = key_of(tl.load(logits + token), token), tl.zeros((TILE,), tl.int32)
    for start in range(0, vocab_size, TILE):
        tokens = start + tl.arange(0, TILE)
        tile = tl.load(logits + tokens, tokens < vocab_size, float("-inf"))
        counts += (key_of(tile, tokens) >= own_key).to(tl.int32)
    return tl.sum(counts)


@triton.jit
def _copy_allowed(
    logits: tl.tensor,
    scores: tl.tensor,
    vocab_size: tl.tensor,
    bitmask: tl.tensor,
    has_bitmask: tl.tensor,
    max_logit: tl.tensor,
    log_exp_sum: tl.tensor,
) -> None:
    for start in tl.range(0, vocab_size, TILE, loop_unroll_factor=4):
        tokens = start + tl.arange(0, TILE)
        is_token = tokens < vocab_size
        words = tl.load(bitmask + tokens // 32, only_if(is_token, has_bitmask), -1)
        tile = tl.load(logits + tokens, is_token, 0.0) - max_logit - log_exp_sum
        tl.store(scores + tokens, tl.where((words >> (tokens % 32) & 1) != 0, tile, float("-inf")), is_token)
    tl.debug_barrier()


@triton.jit
def _add_biases(scores: tl.tensor, biases: tl.tensor, num_biases: tl.tensor) -> None:
    """`biases` has distinct tokens, and then the bits of their biases."""
    for start in range(0, num_biases, TILE):
        places = start + tl.arange(0, TILE)
        exists = places < num_biases
        own_scores = scores + tl.load(biases + places, exists, 0)
        values = tl.load(biases + num_biases + places, exists, 0).to(tl.float32, bitcast=True)
        tl.store(own_scores, tl.load(own_scores, exists, 0.0) + values, exists)
    tl.debug_barrier()


@triton.jit
def _apply_penalties(
    scores: tl.tensor,
    counts: tl.tensor,
    history: tl.tensor,
    length: tl.tensor,
    num_prompt_tokens: tl.tensor,
    penalties: tl.tensor,
) -> None:
    """A token's count has 1 for being in the history, and 2 for each time that it is in the output."""
    for start in range(0, length, TILE):
        places = start + tl.arange(0, TILE)
        tl.store(counts + tl.load(history + places, places < length, 0), 1, places < length)
    tl.debug_barrier()
    for start in range(num_prompt_tokens, length, TILE):
        places = start + tl.arange(0, TILE)
        tl.atomic_add(
            counts + tl.load(history + places, places < length, 0), 2, places < length, sem="relaxed"
        )
    tl.debug_barrier()
    repetition = tl.load(penalties).to(tl.float32)
    frequency, presence = tl.load(penalties + 1).to(tl.float32), tl.load(penalties + 2).to(tl.float32)
    for start in range(0, length, TILE):
        places = start + tl.arange(0, TILE)
        tokens = tl.load(history + places, places < length, 0)
        # Of the places that have a token, only one gets its count.
        count = tl.atomic_xchg(counts + tokens, 0, places < length, sem="relaxed")
        is_owner = (places < length) & (count > 0)
        before = tl.load(scores + tokens, is_owner, 0.0)
        after = tl.where(before > 0, before / repetition, before * repetition)
        after = tl.minimum(tl.maximum(after, -_LARGEST), _LARGEST)
        after -= frequency * (count // 2).to(tl.float32) + tl.where(count > 1, presence, 0.0)
        tl.store(scores + tokens, after, is_owner & (before > float("-inf")))
    tl.debug_barrier()


@triton.jit
def _write_list(
    scores: tl.tensor,
    lane_tokens: tl.tensor,
    candidates: tl.tensor,
    vocab_size: tl.tensor,
    listed: tl.tensor,
    num_listed: tl.tensor,
    max_logit: tl.tensor,
    log_exp_sum: tl.tensor,
) -> None:
    """Best first. If too few tokens are allowed, -1 follows them."""
    count = list_best(scores, lane_tokens, candidates, vocab_size, num_listed)
    last_key = tl.full((), -LOWEST_KEY, tl.int64)
    for place in range(num_listed):
        best_keys = tl.full((TILE,), LOWEST_KEY, tl.int64)
        for start in range(0, count, TILE):
            tokens, tile = read_tile(scores, candidates, count, True, start)
            keys = key_of(tile, tokens)
            best_keys = tl.where(
                (keys < last_key) & (tile > float("-inf")), tl.maximum(best_keys, keys), best_keys
            )
        last_key = tl.max(best_keys)
        token = tl.where(last_key > LOWEST_KEY, token_of(last_key), -1)
        logprob = tl.load(scores + token, token >= 0, 0.0) - max_logit - log_exp_sum
        tl.store(listed + place, token)
        tl.store(listed + num_listed + place, logprob.to(tl.int32, bitcast=True))


@triton.jit
def _share_of(fraction: tl.tensor, mass: tl.tensor) -> tl.tensor:
    """The least that reaches it, and enough for one token."""
    return tl.minimum(tl.maximum(tl.ceil(fraction * mass.to(tl.float64)).to(tl.int64), 1), mass)


@triton.jit
def _expected_score(row: Distribution, candidates: tl.tensor, count: tl.tensor, mass: tl.tensor) -> tl.tensor:
    moments = tl.zeros((TILE,), tl.int64)
    for start in range(0, count, TILE):
        tokens, scores = read_tile(row.scores, candidates, count, True, start)
        masses = masses_of(row, tokens, scores)
        # In units of the temperature, where no term is larger than the best token's mass.
        exponents = tl.where(masses > 0, (scores - row.best_score) * row.inverse_temperature, 0.0)
        moments += (exponents * masses.to(tl.float32)).to(tl.int64)
    return row.best_score + tl.sum(moments).to(tl.float32) / mass.to(tl.float32) / row.inverse_temperature


@triton.jit
def _token_at(
    row: Distribution, candidates: tl.tensor, count: tl.tensor, is_listed: tl.tensor, uniform: tl.tensor
) -> tl.tensor:
    """The one at `uniform` of the way through the mass, in order of id."""
    mass = total_mass(row, candidates, count, is_listed)
    remaining = tl.minimum((uniform * mass.to(tl.float64)).to(tl.int64), mass - 1)
    start, token = 0, 0
    while (remaining >= 0) & (start < count):
        tokens, scores = read_tile(row.scores, candidates, count, is_listed, start)
        masses = masses_of(row, tokens, scores)
        tile_mass = tl.sum(masses)
        if remaining < tile_mass:
            token = tl.min(tl.where((tl.cumsum(masses) > remaining) & (masses > 0), tokens, 1 << 30))
        remaining -= tile_mass
        start += TILE
    return token


@triton.jit
def _draw(
    scores: tl.tensor,
    best_score: tl.tensor,
    lane_tokens: tl.tensor,
    candidates: tl.tensor,
    vocab_size: tl.tensor,
    floats: tl.tensor,
    top_k: tl.tensor,
) -> tl.tensor:
    factor = tl.minimum(tl.maximum(1 / tl.load(floats), 1 / _LARGEST), _LARGEST).to(tl.float32)
    top_p, typical_p = tl.load(floats + 2), tl.load(floats + 4)
    no_key = tl.full((), LOWEST_KEY, tl.int64)
    lowest_key, count, is_listed = no_key, vocab_size, top_k > 0
    row = Distribution(scores, best_score, factor, no_key, 0, 0.0, no_key)
    if top_k > 0:
        count = list_best(scores, lane_tokens, candidates, vocab_size, top_k)
        lowest_key = find_cutoff(row, candidates, count, top_k, "count")
    if top_p < 1:
        in_top_k = Distribution(scores, best_score, factor, lowest_key, 0, 0.0, no_key)
        mass = total_mass(in_top_k, candidates, count, is_listed)
        target = _share_of(top_p, mass)
        if top_k == 0:
            # All lighter tokens together weigh no more than what the nucleus leaves out.
            lightest = (mass - target) // vocab_size + 1
            heavy = Distribution(scores, best_score, factor, no_key, lightest, 0.0, no_key)
            count = list_candidates(heavy, candidates, vocab_size)
        lowest_key = find_cutoff(in_top_k, candidates, count, target, "mass")
    is_listed |= top_p < 1
    lowest_mass = tl.maximum(tl.ceil(tl.load(floats + 3) * MASS_SCALE).to(tl.int64), 1)
    expected_score, lowest_typical_key = best_score, no_key
    if typical_p < 1:
        kept = Distribution(scores, best_score, factor, lowest_key, lowest_mass, 0.0, no_key)
        count = list_candidates(kept, candidates, vocab_size)
        mass = total_mass(kept, candidates, count, True)
        expected_score = _expected_score(kept, candidates, count, mass)
        centred = Distribution(scores, best_score, factor, lowest_key, lowest_mass, expected_score, no_key)
        lowest_typical_key = find_cutoff(centred, candidates, count, _share_of(typical_p, mass), "typicality")
    is_listed |= typical_p < 1
    final = Distribution(
        scores, best_score, factor, lowest_key, lowest_mass, expected_score, lowest_typical_key
    )
    return _token_at(final, candidates, count, is_listed, tl.load(floats + 1))


@triton.jit
def sample_tokens(
    all_logits: tl.tensor,
    inputs: tl.tensor,
    all_scores: tl.tensor,
    all_candidates: tl.tensor,
    sampled_tokens: tl.tensor,
    results: tl.tensor,
    vocab_size: tl.tensor,
) -> None:
    """`all_scores` and `all_candidates` are scratch: a row as long as the vocabulary for each program."""
    index = tl.program_id(0)
    floats = (inputs + index * _RECORD_WORDS).to(tl.pointer_type(tl.float64))
    integers = inputs + index * _RECORD_WORDS + _FLOAT_WORDS
    logits = all_logits + tl.load(integers).to(tl.int64) * vocab_size
    edited, candidates = (
        all_scores + index.to(tl.int64) * vocab_size,
        all_candidates + index.to(tl.int64) * vocab_size,
    )
    forced_token, is_beam, num_listed = (
        tl.load(integers + 2),
        tl.load(integers + 3) != 0,
        tl.load(integers + 4),
    )
    listed, result = results + tl.load(integers + 5), results + index * _RESULT_WORDS

    lane_scores, lane_tokens = scan_lanes(logits, vocab_size)
    max_logit = tl.max(lane_scores)
    log_exp_sum = _log_exp_sum(logits, vocab_size, max_logit)
    if log_exp_sum != log_exp_sum:
        tl.store(sampled_tokens + index, -1)
        tl.store(result, -1)
        return
    if (num_listed > 0) & ~is_beam:
        _write_list(logits, lane_tokens, candidates, vocab_size, listed, num_listed, max_logit, log_exp_sum)

    scores = logits
    bitmask_start, num_biases, history_length = (
        tl.load(integers + 6),
        tl.load(integers + 7),
        tl.load(integers + 9),
    )
    if is_beam | (bitmask_start > 0) | (num_biases > 0) | (history_length > 0):
        # Beam search applies biases and penalties to logprobs.
        shift, second_shift = tl.where(is_beam, max_logit, 0.0), tl.where(is_beam, log_exp_sum, 0.0)
        _copy_allowed(
            logits, edited, vocab_size, inputs + bitmask_start, bitmask_start > 0, shift, second_shift
        )
        _add_biases(edited, inputs + tl.load(integers + 8), num_biases)
        history = inputs + tl.load(integers + 10)
        _apply_penalties(edited, candidates, history, history_length, tl.load(integers + 11), floats + 5)
        lane_scores, lane_tokens = scan_lanes(edited, vocab_size)
        scores = edited

    best_score = tl.max(lane_scores)
    token, rank = tl.min(tl.where(lane_scores == best_score, lane_tokens, vocab_size)), 0
    if is_beam:
        _write_list(scores, lane_tokens, candidates, vocab_size, listed, num_listed, 0.0, 0.0)
        token = 0
    elif best_score == float("-inf"):
        token = -1
    elif forced_token >= 0:
        token, rank = forced_token, _rank(logits, vocab_size, forced_token)
    elif tl.load(floats) > 0:
        token = _draw(scores, best_score, lane_tokens, candidates, vocab_size, floats, tl.load(integers + 1))
    logprob = tl.where(is_beam, 0.0, tl.load(logits + token, token >= 0, 0.0) - max_logit - log_exp_sum)
    tl.store(sampled_tokens + index, token)
    tl.store(result, token)
    tl.store(result + 1, logprob.to(tl.int32, bitcast=True))
    tl.store(result + 2, rank)
