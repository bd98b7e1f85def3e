"""A line for each case, and a table of them all by dialect."""

from collections import defaultdict

from benchmarks.limits.runner import Result

_STAGES = ("gateway", "broker", "tokenizer", "worker", "detokenizer")

HEADING = (
    f"Times are in seconds, and memory in MB. Growth is that of the {', '.join(_STAGES)}.\n"
    f"{'':4} {'outcome':11} {'time':>6} {'stream':>6} {'short':>6} {'growth':^19} {'Redis/max':9} restarts"
)


def case_lines(result: Result) -> str:
    usage, problems = result.usage, result.problems
    growth = " ".join(f"{usage.growth.get(role, 0) / 1e6:3.0f}" for role in _STAGES)
    line = (
        f"{'FAIL' if problems else 'ok':4} {result.outcome!s:11} {result.seconds:6.2f} "
        f"{result.waits.stream:6.2f} {result.waits.first_token:6.2f} {growth} "
        f"{usage.redis_peak / 1e6:4.0f}/{result.case.capacity.redis_memory / 1e6:<4.0f} "
        f"{len(usage.restarted)}  {result.case.name}"
    )
    return "\n       ".join([line, *problems])


def markdown_table(header: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in [header, *rows]]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def summary(results: list[Result]) -> str:
    by_dialect = defaultdict(list)
    for result in results:
        by_dialect[result.case.route.dialect].append(result)
    header = ["Dialect", "Cases passed", "Stream's longest wait", "Slowest first token"]
    header += ["Most growth in a case", "Restarts", "Redis, of its budget"]
    rows = [_summary_row(name, group) for name, group in [*by_dialect.items(), ("All", results)]]
    growth, role = max((size, role) for r in results for role, size in r.usage.total_growth.items())
    footer = f"The most that a stage grew from its start was {growth / 1e6:.0f} MB (the {role})."
    return f"{markdown_table(header, rows)}\n\n{footer}"


def _summary_row(name: str, results: list[Result]) -> list[str]:
    growth, role = max((size, role) for result in results for role, size in result.usage.growth.items())
    return [
        name,
        f"{sum(not result.problems for result in results)} of {len(results)}",
        f"{max(result.waits.stream for result in results):.2f} s",
        f"{max(result.waits.first_token for result in results):.2f} s",
        f"{growth / 1e6:.0f} MB ({role})",
        str(sum(len(result.usage.restarted) for result in results)),
        f"{max(result.usage.redis_peak / result.case.capacity.redis_memory for result in results):.0%}",
    ]
