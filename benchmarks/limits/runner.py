"""Runs cases on a real server, which it replaces whenever a case may have left it in a bad way."""

import asyncio
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

from benchmarks.limits.bystander import Bystander, Waits, start_bystander
from benchmarks.limits.case import Case
from benchmarks.limits.dialects import ROUTE_BY_NAME
from benchmarks.limits.outcomes import FAILED, Outcome
from benchmarks.limits.sender import connect
from benchmarks.limits.server import BYSTANDER_KEY, Capacity, LimitsServer
from benchmarks.limits.usage import Usage, UsageMeter

MAX_WAIT_SECONDS = 1.0
MAX_GROWTH_BYTES = 500_000_000
# A case is given up at this many times a bound on memory, to spare the machine.
_GIVE_UP_FACTOR = 1.5


@dataclass(frozen=True)
class Result:
    case: Case
    outcome: Outcome
    seconds: float
    waits: Waits
    usage: Usage

    @property
    def problems(self) -> list[str]:
        case, waits, usage = self.case, self.waits, self.usage
        problems = []
        if not case.expected.is_met_by(self.outcome):
            problems.append(f"expected {case.expected}; got {self.outcome}: {self.outcome.message[:300]}")
        if waits.stream > MAX_WAIT_SECONDS:
            problems.append(f"the stream waited {waits.stream:.2f} s")
        if waits.first_token > MAX_WAIT_SECONDS:
            problems.append(f"a short request waited {waits.first_token:.2f} s")
        if waits.errors:
            problems.append(f"{len(waits.errors)} ordinary requests failed, the first with {waits.errors[0]}")
        if waits.num_overloaded and not case.fills_redis:
            problems.append(f"{waits.num_overloaded} ordinary requests got 429")
        problems += [f"the {role} restarted" for role in usage.restarted]
        for role, growth in usage.total_growth.items():
            if growth >= MAX_GROWTH_BYTES:
                problems.append(f"the {role} has grown by {growth / 1e6:.0f} MB since it started")
        if usage.redis_peak > case.capacity.redis_memory:
            problems.append("Redis passed its budget")
        return problems


class GivenUp(Exception):
    pass


class Runner:
    def __init__(self, model: Path, deadline_seconds: float, with_bystander: bool) -> None:
        self._model = model
        self._deadline_seconds = deadline_seconds
        self._with_bystander = with_bystander
        self._cleanup = AsyncExitStack()
        self._server: LimitsServer | None = None
        self._bystander: Bystander | None = None

    async def run(self, case: Case) -> Result:
        if self._server is None or self._server.capacity != case.capacity:
            await self._start_server(case.capacity)
        await self._meter.start()
        started_at = time.monotonic()
        try:
            outcome, is_unfinished = await self._run_guarded(case), False
        except Exception as error:
            outcome, is_unfinished = Outcome(FAILED, f"{type(error).__name__}: {error}"), True
        seconds = time.monotonic() - started_at
        waits = self._bystander.take_waits(at_once=is_unfinished) if self._bystander else Waits()
        result = Result(case, outcome, seconds, waits, await self._meter.finish())
        usage = result.usage
        if usage.restarted:
            print(self._server.log, file=sys.stderr)
        is_too_large = max(usage.total_growth.values(), default=0) >= MAX_GROWTH_BYTES
        if is_unfinished or usage.restarted or is_too_large or usage.redis_peak > case.capacity.redis_memory:
            await self.stop_server()
        return result

    async def stop_server(self) -> None:
        await self._cleanup.aclose()
        self._server = self._bystander = None

    async def _start_server(self, capacity: Capacity) -> None:
        await self.stop_server()
        folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()))
        self._server = server = self._cleanup.enter_context(LimitsServer(folder, self._model, capacity))
        self._sender = await self._cleanup.enter_async_context(connect(server))
        # What a stage loads on first use is no case's growth.
        await self._sender.send(ROUTE_BY_NAME["triton-grpc"], {"guided_regex": "a"})
        await self._sender.send(ROUTE_BY_NAME["chat stream"], {})
        if self._with_bystander:
            self._bystander = self._cleanup.enter_context(start_bystander(server.url, BYSTANDER_KEY))
        self._meter = UsageMeter(server, self._sender.redis)

    async def _run_guarded(self, case: Case) -> Outcome:
        work = asyncio.ensure_future(case.action(self._sender.with_key(case.key), case.route, case.size))
        # Each ends with the reason to give up.
        guards = [
            asyncio.sleep(self._deadline_seconds, f"it took over {self._deadline_seconds:g} s"),
            self._meter.until_a_stage_grows_by(int(_GIVE_UP_FACTOR * MAX_GROWTH_BYTES)),
            self._meter.until_redis_holds(int(_GIVE_UP_FACTOR * case.capacity.redis_memory)),
        ]
        tasks = [work, *map(asyncio.ensure_future, guards)]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if work in done:
            return work.result()
        raise GivenUp(done.pop().result())
