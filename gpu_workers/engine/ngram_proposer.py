"""Prompt-lookup speculation: proposes what followed a sequence's last few tokens when they came before.

Draft tokens only add rows to a step. Every token is still the one that the sampler gives.
"""

from array import array

# How far back a sequence is searched.
MAX_LOOKUP_TOKENS = 1 << 15
# Matches that start inside a token. Each costs a turn of a Python loop, and a prompt can be made of them.
_MAX_FALSE_MATCHES = 64
# Shortest first. A match is trusted for about as many draft tokens as it is long.
_NGRAM_SIZES = (3, 6, 12, 24)
_MAX_BACKOFF = len(_NGRAM_SIZES) - 2


def propose(token_ids: "array[int]", max_draft_tokens: int, backoff: int) -> list[int]:
    """Each level of `backoff` rules out one more of the short n-gram sizes."""
    packed = token_ids.tobytes()
    matched_size = continuation = 0
    for size in _NGRAM_SIZES[backoff:]:
        match = _last_earlier_match(packed, size, token_ids.itemsize)
        if match is None:
            break
        matched_size, continuation = size, match + size
    # A continuation that reaches the end of the sequence is taken to go on repeating.
    period = len(token_ids) - continuation
    return [token_ids[continuation + index % period] for index in range(min(max_draft_tokens, matched_size))]


def next_backoff(backoff: int, num_draft_tokens: int, num_accepted: int) -> int:
    if num_accepted == num_draft_tokens:
        return max(0, backoff - 1)
    if 3 * num_accepted < num_draft_tokens:
        return min(_MAX_BACKOFF, backoff + 1)
    return backoff


def _last_earlier_match(packed: bytes, size: int, token_bytes: int) -> int | None:
    """The position at which the last `size` tokens last occurred before. Searching bytes is far faster."""
    ngram = packed[-size * token_bytes :]
    latest_start = len(packed) - (size + 1) * token_bytes
    for _ in range(_MAX_FALSE_MATCHES):
        start = packed.rfind(ngram, 0, latest_start + len(ngram)) if latest_start >= 0 else -1
        if start < 0:
            break
        # The bytes can also match at an offset that is inside a token.
        if start % token_bytes == 0:
            return start // token_bytes
        latest_start = start - 1
    return None
