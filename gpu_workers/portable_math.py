"""Functions with the same bits on every host. Those of `math` and PyTorch vary with the library and the CPU.

Square roots and the four basic operations need no stand-in, since IEEE 754 fixes their results.
"""

from decimal import Context, Decimal
from functools import lru_cache

# Decimal's ln and exp are correctly rounded. With no traps, they give infinities and NaN as floats do.
_DECIMAL = Context(prec=40, traps=[])


def exp(x: float) -> float:
    return float(_DECIMAL.exp(Decimal(x)))


def log(x: float) -> float:
    return float(_DECIMAL.ln(Decimal(x)))


@lru_cache(4096)
def power(base: float, exponent: float) -> float:
    """For a positive base."""
    if exponent == 1:
        return float(base)
    return float(_DECIMAL.exp(_DECIMAL.multiply(_DECIMAL.ln(Decimal(base)), Decimal(exponent))))
