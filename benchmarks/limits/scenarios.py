"""Cases that take more than one call: pausing, competing keys, full queues and a full Redis."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from functools import partial

import aiohttp

from benchmarks.limits.case import Case
from benchmarks.limits.checkpoint import CONTEXT
from benchmarks.limits.dialects import ROUTE_BY_NAME, Route, routes_that_take
from benchmarks.limits.outcomes import ENDED, FAILED, Expected, Outcome
from benchmarks.limits.sender import POLL_SECONDS, Sender, read_outcome
from benchmarks.limits.server import LOAD_KEY, SECOND_KEY, SMALL, THIRD_KEY

_NATIVE = ROUTE_BY_NAME["native"]
_SHORT = {"max_tokens": 2}
# Sampled, so that speculation does not shorten it.
_ENDLESS = {"max_tokens": CONTEXT - 100, "temperature": 1}
_ENDLESS_WITH_LOGPROBS = _ENDLESS | {"n": 128, "top_logprobs": 20}
_FAIR_SHARES = (0.35, 0.65)


@asynccontextmanager
async def _open_stream(
    sender: Sender, route: Route, request_id: str = "", after: int = 0
) -> AsyncIterator[aiohttp.ClientResponse]:
    """Starts an endless request, or resumes it. Leaving the block disconnects."""
    method, (path, body) = "POST", route.encode_json(_ENDLESS_WITH_LOGPROBS)
    last_event_id = f"{request_id}:{after}" if request_id else ""
    if route.dialect == "native":
        if not request_id:
            async with sender.request(method, path, body) as accepted:
                accepted.raise_for_status()
                request_id = (await accepted.json())["id"]
        method, path, body = "GET", f"/v1/requests/{request_id}/events", None
    async with sender.request(method, path, body, last_event_id) as response:
        response.raise_for_status()
        yield response
        response.close()


async def _log_length(sender: Sender, request_id: str) -> int:
    return await sender.redis.xlen(f"tokenline:events:{request_id}")


async def _pause_and_resume(sender: Sender, route: Route, num_events: int) -> Outcome:
    async with _open_stream(sender, route) as response:
        request_id = response.headers["x-request-id"]
        reading = asyncio.create_task(read_outcome(route, response))
        try:
            while await _log_length(sender, request_id) < num_events:
                if reading.done():
                    return Outcome(FAILED, f"It ended too soon. {reading.result().message}")
                await asyncio.sleep(POLL_SECONDS)
        finally:
            reading.cancel()
    await sender.wait_for_state(request_id, "paused")
    paused_at = await _log_length(sender, request_id)
    async with _open_stream(sender, route, request_id, paused_at) as response:
        numbers = []
        async for line in response.content:
            if line.startswith(b"id: "):
                numbers.append(int(line.rpartition(b":")[2]))
            if len(numbers) == 256:
                break
    if numbers != list(range(paused_at + 1, paused_at + 257)):
        return Outcome(FAILED, f"After event {paused_at} came {len(numbers)} events, from {numbers[:1]}.")
    path = f"/v1/requests/{request_id}"
    await sender.call("GET", path)
    await sender.call("POST", f"{path}/cancel")
    await sender.call("DELETE", path)
    return Outcome(ENDED)


async def _compete(sender: Sender, route: Route, num_tokens: int) -> Outcome:
    """Each key alone would fill the batch. The first starts earlier, and asks for twice as much."""
    tokens: Counter[str] = Counter()

    async def keep_busy(key: str, num_choices: int) -> None:
        path, body = route.encode_json({"n": num_choices, "max_tokens": 16, "temperature": 1})
        while tokens.total() < num_tokens:
            async with sender.with_key(key).request("POST", path, body) as response:
                response.raise_for_status()
                async for chunk in response.content.iter_any():
                    if tokens.total() < num_tokens:
                        tokens[key] += chunk.count(b"data: {")

    async with asyncio.TaskGroup() as tasks:
        for key, num_clients, num_choices in [(LOAD_KEY, 8, 128), (SECOND_KEY, 32, 16)]:
            for _ in range(num_clients):
                tasks.create_task(keep_busy(key, num_choices))
    share = tokens[SECOND_KEY] / tokens.total()
    least, most = _FAIR_SHARES
    return Outcome(ENDED if least <= share <= most else FAILED, f"The second key got {share:.0%}.")


async def _beside_unfinished(keys: tuple[str, ...], sender: Sender, route: Route, position: int) -> Outcome:
    """Sends a request when these keys have `position - 1` unfinished ones in the background."""
    path, body = _NATIVE.encode_json(_ENDLESS)

    async def submit(owner: Sender) -> tuple[Sender, str]:
        async with owner.request("POST", path, body) as response:
            response.raise_for_status()
            return owner, f"/v1/requests/{response.headers['x-request-id']}"

    owners = [sender.with_key(keys[index % len(keys)]) for index in range(position - 1)]
    unfinished = await asyncio.gather(*map(submit, owners))
    outcome = await sender.send(route, _SHORT)
    await asyncio.gather(*(owner.call("DELETE", path) for owner, path in unfinished))
    return outcome


async def _outgrow_redis(sender: Sender, route: Route, max_tokens: int) -> Outcome:
    outcome = await sender.send(route, {"top_logprobs": 20, "max_tokens": max_tokens})
    if not outcome.request_id:
        return Outcome(FAILED, f"It was {outcome} at once.")
    await sender.call("DELETE", f"/v1/requests/{outcome.request_id}")
    while (await sender.send(route, _SHORT)).status == 429:
        await asyncio.sleep(POLL_SECONDS)
    # A reply that is not streamed has the error's status.
    return outcome if outcome.status == ENDED else Outcome(FAILED, outcome.message)


def _queue_cases() -> Iterator[Case]:
    # The inbox has no key, and waits for room.
    routes = [route for route in routes_that_take(_SHORT) if route.dialect != "inbox"]
    limits = [
        ("--max-key-requests", SMALL.max_key_requests, (LOAD_KEY,), routes),
        # Only in the background: a full interactive queue rightly refuses the bystander too.
        ("--max-queue", SMALL.max_queue, (SECOND_KEY, THIRD_KEY), [_NATIVE]),
    ]
    for flag, most, keys, limited_routes in limits:
        action = partial(_beside_unfinished, keys)
        title = f"request number {{}} of {flag}"
        for route in limited_routes:
            yield Case(f"at the limit, {title}", route, most, action, capacity=SMALL)
            yield Case(f"past the limit, {title}", route, most + 1, action, Expected((429,), flag), SMALL)


def scenario_cases() -> Iterator[Case]:
    title = "n of 128 with 20 logprobs: paused at {} events, resumed, read and cancelled"
    yield Case(title, ROUTE_BY_NAME["native stream"], 156_000, _pause_and_resume, scales=True)
    yield Case(title, ROUTE_BY_NAME["completions stream"], 33_000, _pause_and_resume, scales=True)
    yield Case("two busy keys share {} tokens", ROUTE_BY_NAME["completions stream"], 60_000, _compete)
    yield from _queue_cases()
    for name in ("chat stream", "completions", "tgi stream", "native"):
        yield Case(
            "a reply of {} tokens with 20 logprobs outgrows --redis-memory",
            ROUTE_BY_NAME[name],
            32_000,
            _outgrow_redis,
            Expected((FAILED,), "--redis-memory"),
            SMALL,
            fills_redis=True,
        )
