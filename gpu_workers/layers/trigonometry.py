"""Cosines and sines with the same bits on every host, from sums and products alone."""

import math

import numpy
from numpy.typing import NDArray

Doubles = NDArray[numpy.float64]

# Their sum is pi. The first two have 26 bits, so their products with a count of half turns are exact.
_PI_PARTS = tuple(map(float.fromhex, ["0x1.921fb5p+1", "0x1.110b46p-25", "0x1.1a62633145c07p-53"]))
# Taylor's coefficients of x^0, x^2 and so on: enough for a quarter turn.
_COSINE_SERIES = [(-1) ** term / math.factorial(2 * term) for term in range(11)]
_SINE_SERIES = [(-1) ** term / math.factorial(2 * term + 1) for term in range(11)]


def cos_and_sin(angles: Doubles) -> tuple[Doubles, Doubles]:
    """Within 1e-15, for angles up to 4e8."""
    half_turns = numpy.rint(angles / math.pi)
    rest = angles
    for part in _PI_PARTS:
        rest = rest - half_turns * part
    signs = 1.0 - 2 * (half_turns.astype(numpy.int64) & 1)
    squares = rest * rest
    return _polynomial(_COSINE_SERIES, squares) * signs, _polynomial(_SINE_SERIES, squares) * rest * signs


def _polynomial(coefficients: list[float], x: Doubles) -> Doubles:
    total = numpy.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        # Separate calls, so that no build of NumPy can fuse them.
        total *= x
        total += coefficient
    return total
