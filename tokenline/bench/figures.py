"""Turns arrival times into figures, and figures into a table."""

from itertools import pairwise
from statistics import median

from tokenline.bench.endpoint import Timing

Figures = dict[str, float]

_HEADINGS = {
    "tokens_per_s": "tokens/s",
    "first_token_ms": "first token, ms",
    "gap_p50_ms": "median gap, ms",
    "gap_p99_ms": "p99 gap, ms",
}


def figures_of(timings: list[Timing], tokens_each: int) -> Figures:
    seconds = max(timing.chunks[-1] for timing in timings) - min(timing.sent for timing in timings)
    gaps = sorted(later - earlier for timing in timings for earlier, later in pairwise(timing.chunks)) or [0]
    return {
        "tokens_per_s": round(len(timings) * tokens_each / seconds, 1),
        "first_token_ms": round(1000 * median(timing.chunks[0] - timing.sent for timing in timings), 1),
        "gap_p50_ms": round(1000 * median(gaps), 1),
        "gap_p99_ms": round(1000 * gaps[int(0.99 * len(gaps))], 1),
    }


def medians(runs: list[Figures]) -> Figures:
    return {name: median(run[name] for run in runs) for name in _HEADINGS}


def table(results: dict[str, Figures]) -> str:
    rows = [("workload", list(_HEADINGS.values()))]
    rows += [(name, [f"{figures[key]:,.1f}" for key in _HEADINGS]) for name, figures in results.items()]
    return "\n".join(f"{name:<10}" + "".join(f"{cell:>17}" for cell in cells) for name, cells in rows)
