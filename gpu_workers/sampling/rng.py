"""Sampling's randomness. It has no state, so no batch, pre-emption or crash can shift it."""

from functools import lru_cache

_MASK = (1 << 64) - 1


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
