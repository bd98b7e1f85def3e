"""Divides a dimension among ranks."""

from itertools import accumulate, pairwise


def divide(total: int, ranks: int, unit: int = 1, extras_last: bool = False) -> list[range]:
    """As evenly as whole units allow. A share may be empty."""
    each, extras = divmod(-(-total // unit), ranks)
    sizes = [(each + (rank < extras)) * unit for rank in range(ranks)]
    edges = accumulate(reversed(sizes) if extras_last else sizes, initial=0)
    return [range(min(start, total), min(stop, total)) for start, stop in pairwise(edges)]


def scaled(shares: list[range], factor: int) -> list[range]:
    return [range(share.start * factor, share.stop * factor) for share in shares]
