"""Sends the largest legal requests, and illegal ones, on every dialect, to a server of a tiny random model.

python -m benchmarks.limits            each case beside an ordinary stream and short requests
python -m benchmarks.limits scaling    each heavy case that is accepted, against a tenth of that size

The exit code is 1 if an outcome is wrong, an ordinary request waits over 1 s, a stage restarts or grows by
500 MB, Redis passes its budget, or ten times the size costs a stage over 15 times as much.
It needs Linux. The cases are tables, in limit_cases.py, heavy_cases.py and scenarios.py.
"""

import argparse
import asyncio
import os
import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.limits.case import Case
from benchmarks.limits.checkpoint import write_checkpoint
from benchmarks.limits.heavy_cases import heavy_cases
from benchmarks.limits.limit_cases import limit_cases
from benchmarks.limits.outcomes import ENDS
from benchmarks.limits.report import HEADING, case_lines, summary
from benchmarks.limits.runner import Runner
from benchmarks.limits.scaling import compare, comparison_lines, scaling_summary
from benchmarks.limits.scenarios import scenario_cases


def choose_cases(flags: argparse.Namespace) -> list[Case]:
    cases = [*limit_cases(), *heavy_cases(flags.every_route), *scenario_cases()]
    if flags.mode == "scaling":
        cases = [case for case in cases if case.scales and case.expected == ENDS]
    if flags.only:
        cases = [case for case in cases if flags.only.search(case.name)]
    return [
        replace(case, size=max(1, round(case.size * flags.scale))) if case.scales else case for case in cases
    ]


async def check_limits(runner: Runner, cases: list[Case]) -> bool:
    print(HEADING)
    results = []
    for case in cases:
        results.append(await runner.run(case))
        print(case_lines(results[-1]), flush=True)
    print(f"\n{summary(results)}")
    return not any(result.problems for result in results)


async def check_scaling(runner: Runner, cases: list[Case]) -> bool:
    comparisons = []
    for case in cases:
        comparisons.append(await compare(runner, case))
        print(comparison_lines(comparisons[-1]), flush=True)
    print(f"\n{scaling_summary(comparisons)}")
    return not any(comparison.problems for comparison in comparisons)


async def run(model: Path, cases: list[Case], flags: argparse.Namespace) -> bool:
    is_scaling = flags.mode == "scaling"
    # A bystander's own cost would hide a case's.
    runner = Runner(model, flags.deadline, with_bystander=not is_scaling)
    try:
        return await (check_scaling if is_scaling else check_limits)(runner, cases)
    finally:
        await runner.stop_server()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("mode", nargs="?", choices=["limits", "scaling"], default="limits")
    parser.add_argument("--only", type=re.compile, metavar="PATTERN", help="a regex to find in cases' names")
    parser.add_argument("--list", action="store_true", help="print the cases' names, and run none")
    parser.add_argument("--every-route", action="store_true", help="also for slow cases, which take a few")
    parser.add_argument("--scale", type=float, default=1, help="multiplies each size that is not a limit")
    parser.add_argument("--deadline", type=float, default=120, help="seconds for one case (default: 120)")
    flags = parser.parse_args()
    cases = choose_cases(flags)
    if not cases:
        parser.error("no case has such a name; --list prints them")
    if flags.list:
        print("\n".join(case.name for case in cases))
        return 0
    # Or gRPC logs a line whenever a server is started.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    with tempfile.TemporaryDirectory() as folder:
        model = write_checkpoint(Path(folder))
        return 0 if asyncio.run(run(model, cases, flags)) else 1


if __name__ == "__main__":
    sys.exit(main())
