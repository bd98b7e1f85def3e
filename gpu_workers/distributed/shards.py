"""Divides a dimension among ranks. A rank's shard is a range of it."""

from itertools import accumulate, pairwise


def split_evenly(total: int, num_ranks: int, unit: int = 1, extras_last: bool = False) -> list[range]:
    """As evenly as whole units allow. A shard may be empty."""
    num_units = -(-total // unit)
    units_each, extra_units = divmod(num_units, num_ranks)
    sizes = [(units_each + 1) * unit] * extra_units + [units_each * unit] * (num_ranks - extra_units)
    edges = accumulate(reversed(sizes) if extras_last else sizes, initial=0)
    return [range(min(start, total), min(stop, total)) for start, stop in pairwise(edges)]


def scale_shards(shards: list[range], factor: int) -> list[range]:
    return [range(shard.start * factor, shard.stop * factor) for shard in shards]
