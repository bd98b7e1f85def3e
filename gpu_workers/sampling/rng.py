"""Sampling's randomness. It has no state, so no batch, pre-emption or crash can shift it."""

_MASK = (1 << 64) - 1


def uniform(seed: int, stream: int, position: int) -> float:
    """A number in [0, 1) that depends on nothing else: SplitMix64's finaliser over each in turn."""
    return uniform_at(stream_state(seed, stream), position)


def stream_state(seed: int, stream: int) -> int:
    return _mix(_mix(0, seed), stream)


def uniform_at(state: int, position: int) -> float:
    return (_mix(state, position) >> 11) * 2.0**-53


def _mix(state: int, value: int) -> int:
    state = (state + value + 0x9E3779B97F4A7C15) & _MASK
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    state = (state ^ state >> 27) * 0x94D049BB133111EB & _MASK
    return state ^ state >> 31
