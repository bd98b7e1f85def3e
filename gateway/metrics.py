"""/metrics for the whole pipeline. Totals are kept in Redis, so every gateway gives the same."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate
from typing import get_args
from weakref import WeakSet

from fastapi import APIRouter, Response
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from gateway.broker_client import BrokerClient
from tokenline.errors import Cancelled, TokenlineError, Unavailable
from tokenline.protocol.messages import ClusterStatus, Role
from tokenline.store.connection import AsyncStore
from tokenline.store.operations import ENDED_STATES, Count, Totals

# Errors for which no request was stored, by code, until they have been added to the totals.
_refusals: Counter[str] = Counter()
# Errors read from a request's log, which Redis has counted itself.
already_counted: WeakSet[TokenlineError] = WeakSet()

_TOTALS = {
    "prompt_tokens": "Prompt tokens of accepted requests",
    "generated_tokens": "Tokens generated and logged",
    "recoveries": "Attempts given up after a fault or a drain, to be made again",
    "pauses": "Requests paused for lack of a reader",
}
_HISTOGRAMS = {
    "first_token": "From a request's submission to its first logged token",
    "token_gap": "From one batch of a request's logged tokens to the next",
}
_WORKER_GAUGES = {
    "running": ("running_sequences", "Sequences in the worker's batch"),
    "waiting": ("waiting_sequences", "Sequences that the worker has no room for yet"),
    "kv_tokens": ("cache_capacity_tokens", "Size of the worker's cache"),
    "kv_tokens_used": ("cache_used_tokens", "Cache held by running sequences"),
}
_WORKER_COUNTERS = {
    "steps": ("steps", "Steps run"),
    "admitted_tokens": ("cache_query_tokens", "Tokens looked up in the prefix cache"),
    "cached_tokens": ("cache_hit_tokens", "Tokens found in the prefix cache"),
    "preemptions": ("preemptions", "Sequences that gave up their cache, to be computed again"),
    "draft_tokens": ("guessed_tokens", "Draft tokens proposed by speculation"),
    "accepted_draft_tokens": ("right_guesses", "Draft tokens that were accepted"),
}


def count_refusal(error: TokenlineError) -> None:
    if not isinstance(error, Cancelled) and error not in already_counted:
        _refusals[error.code] += 1


def _labelled(family: CounterMetricFamily | GaugeMetricFamily, values: dict[str, int]) -> Metric:
    for label, value in values.items():
        family.add_metric([label], value)
    return family


class _Collector:
    def __init__(self, cluster: ClusterStatus, totals: Totals | None) -> None:
        self._cluster = cluster
        self._totals = totals

    def collect(self) -> Iterator[Metric]:
        yield from self._from_heartbeats()
        if self._totals:
            yield from self._from_redis(self._totals)

    def _from_heartbeats(self) -> Iterator[Metric]:
        cluster = self._cluster
        workers = {f"{stage.host}:{stage.pid}": stage.worker for stage in cluster.stages if stage.worker}
        yield GaugeMetricFamily("tokenline_ready", "Whether requests can be served", int(not cluster.missing))
        stages = {role: sum(stage.role == role for stage in cluster.stages) for role in get_args(Role)}
        yield _labelled(GaugeMetricFamily("tokenline_stages", "Live stages", labels=["role"]), stages)
        yield GaugeMetricFamily("tokenline_queued_requests", "Requests waiting at the broker", cluster.queued)
        for kind, table in [(GaugeMetricFamily, _WORKER_GAUGES), (CounterMetricFamily, _WORKER_COUNTERS)]:
            for field, (name, description) in table.items():
                values = {label: getattr(worker, field) for label, worker in workers.items()}
                yield _labelled(kind(f"tokenline_{name}", description, labels=["worker"]), values)

    def _from_redis(self, totals: Totals) -> Iterator[Metric]:
        counts = Counter(totals.counts)
        description = "Requests that are queued, running or in the inbox; the figure to scale workers on"
        yield GaugeMetricFamily("tokenline_backlog_requests", description, totals.backlog)
        ended = {state: counts[f"ended:{state}"] for state in ENDED_STATES}
        yield _labelled(CounterMetricFamily("tokenline_requests", "Ended requests", labels=["state"]), ended)
        errors = {name.removeprefix("error:"): counts[name] for name in counts if name.startswith("error:")}
        yield _labelled(
            CounterMetricFamily("tokenline_errors", "Refusals and failures", labels=["code"]), errors
        )
        for name, description in _TOTALS.items():
            yield CounterMetricFamily(f"tokenline_{name}", description, counts[name])
        bounds = [*(str(bound / 1000) for bound in totals.bounds), "+Inf"]
        for name, description in _HISTOGRAMS.items():
            below = accumulate(counts[f"{name}:{bound}"] for bound in [*totals.bounds, "more"])
            buckets = list(zip(bounds, below, strict=True))
            yield HistogramMetricFamily(
                f"tokenline_{name}_seconds", description, buckets, counts[f"{name}:sum"] / 1000
            )


async def _count(store: AsyncStore) -> Totals | None:
    """Adds this gateway's refusals to the totals. None if Redis does not answer soon."""
    added = {f"error:{code}": count for code, count in _refusals.items()}
    with suppress(Unavailable, TimeoutError):
        _refusals.clear()
        return await asyncio.wait_for(store.run(Count(added)), 2)
    _refusals.update({name.removeprefix("error:"): count for name, count in added.items()})
    return None


async def report_refusals(store: AsyncStore) -> None:
    while True:
        await asyncio.sleep(1)
        if _refusals:
            await _count(store)


def metrics_routes(store: AsyncStore, cluster: BrokerClient) -> APIRouter:
    router = APIRouter()

    @router.get("/metrics")
    async def metrics() -> Response:
        text = generate_latest(_Collector(cluster.status, await _count(store)))
        return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")

    return router
