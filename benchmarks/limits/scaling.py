"""What ten times the input costs each stage, in CPU time and in memory."""

from dataclasses import dataclass, replace

from benchmarks.limits.case import Case
from benchmarks.limits.report import markdown_table
from benchmarks.limits.runner import Result, Runner

# Linear work gives 10, give or take the noise. Quadratic work gives up to 100.
MAX_RATIO = 15
# A smaller cost counts as this much. CPU time comes in ticks of 10 ms, and memory in arenas of 1 MB.
_MIN_CPU_SECONDS = 0.05
_MIN_BYTES = 5_000_000


@dataclass(frozen=True)
class Comparison:
    small: Result
    large: Result

    @property
    def cpu_ratios(self) -> dict[str, float]:
        small, large = self.small.usage.cpu_seconds, dict(self.large.usage.cpu_seconds)
        if self.large.case.is_one_long_sequence:
            large.pop("worker", None)
        return _ratios(small, large, _MIN_CPU_SECONDS)

    @property
    def memory_ratios(self) -> dict[str, float]:
        return _ratios(_memory(self.small), _memory(self.large), _MIN_BYTES)

    @property
    def problems(self) -> list[str]:
        problems = self.small.problems + self.large.problems
        for cost, ratios in [("CPU time", self.cpu_ratios), ("memory", self.memory_ratios)]:
            problems += [
                f"the {role}'s {cost} grew {r:.0f} times" for role, r in ratios.items() if r > MAX_RATIO
            ]
        return problems


async def compare(runner: Runner, case: Case) -> Comparison:
    # A fresh server, since a stage's peak says little once it has freed memory to reuse.
    await runner.stop_server()
    small = await runner.run(replace(case, size=max(1, case.size // 10)))
    return Comparison(small, await runner.run(case))


def comparison_lines(comparison: Comparison) -> str:
    small, large, problems = comparison.small, comparison.large, comparison.problems
    lines = [f"{'FAIL' if problems else 'ok':4} {large.case.name} ({small.outcome}, then {large.outcome})"]
    small_bytes, large_bytes = _memory(small), _memory(large)
    for role, seconds in large.usage.cpu_seconds.items():
        lines.append(
            f"{role:11} {small.usage.cpu_seconds.get(role, 0):5.2f} to {seconds:5.2f} s of CPU, "
            f"{small_bytes.get(role, 0) / 1e6:4.0f} to {large_bytes.get(role, 0) / 1e6:4.0f} MB"
        )
    return "\n       ".join(lines + problems)


def scaling_summary(comparisons: list[Comparison]) -> str:
    header = ["Case, against a tenth of its size", "CPU time, worst stage", "Peak memory, worst stage"]
    rows = [[c.large.case.name, _worst(c.cpu_ratios), _worst(c.memory_ratios)] for c in comparisons]
    return markdown_table(header, rows)


def _memory(result: Result) -> dict[str, int]:
    usage = result.usage
    return usage.total_growth | {"redis": usage.redis_peak - usage.redis_before}


def _ratios(small: dict[str, float], large: dict[str, float], floor: float) -> dict[str, float]:
    return {role: max(floor, cost) / max(floor, small.get(role, 0)) for role, cost in large.items()}


def _worst(ratios: dict[str, float]) -> str:
    role = max(ratios, key=ratios.__getitem__)
    return f"{ratios[role]:.1f}× ({role})"
