"""/metrics for the whole pipeline. Totals are kept in Redis, so every gateway gives the same."""

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from typing import get_args

from fastapi import Response
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from gateway.broker_client import BrokerClient
from gateway.error_counts import flush_error_counts
from gateway.http.routing import Router
from gateway.request_service import RequestService
from tokenline.protocol.messages import ClusterStatus, Role
from tokenline.store.operations import ENDED_STATES, Totals

# Each has some 50 series, and is read from Redis in the same call. Any more count only in the totals.
MAX_COUNTED_MODELS = 64

_TOTALS = {
    "prompt_tokens": "Prompt tokens of accepted requests",
    "generated_tokens": "Tokens generated and logged",
    "recoveries": "Attempts given up after a fault or a drain, to be made again",
    "pauses": "Requests paused for lack of a reader",
    "evictions": "Results forgotten before their retention ended, to make room",
}
_TOTALS_BY_MODEL = ("prompt_tokens", "generated_tokens")
_HISTOGRAMS = {
    "first_token": "From a request's submission to its first logged token",
    "token_gap": "From one batch of a request's logged tokens to the next",
}
# For each field of a worker's status: the metric's name and its description.
_WORKER_GAUGES = {
    "running": ("running_sequences", "Sequences in the worker's batch"),
    "waiting": ("waiting_sequences", "Sequences that the worker has no room for yet"),
    "kv_tokens": ("cache_capacity_tokens", "Size of the worker's cache"),
    "kv_tokens_used": ("cache_used_tokens", "Cache held by running sequences"),
    "adopted_tokens": ("cache_adopted_tokens", "Cache that the worker took over from a dead one"),
}
_WORKER_COUNTERS = {
    "steps": ("steps", "Steps run"),
    "admitted_tokens": ("cache_query_tokens", "Tokens looked up in the prefix cache"),
    "cached_tokens": ("cache_hit_tokens", "Tokens found in the prefix cache"),
    "preemptions": ("preemptions", "Sequences that gave up their cache, to be computed again"),
    "draft_tokens": ("guessed_tokens", "Draft tokens proposed by speculation"),
    "accepted_draft_tokens": ("right_guesses", "Draft tokens that were accepted"),
}


def _with_samples(family: CounterMetricFamily | GaugeMetricFamily, by_label: dict[str, int]) -> Metric:
    for label, value in by_label.items():
        family.add_metric([label], value)
    return family


def _cluster_metrics(cluster: ClusterStatus) -> Iterator[Metric]:
    yield GaugeMetricFamily("tokenline_ready", "Whether requests can be served", int(not cluster.missing))
    live = Counter(stage.role for stage in cluster.stages)
    by_role = {role: live[role] for role in get_args(Role)}
    yield _with_samples(GaugeMetricFamily("tokenline_stages", "Live stages", labels=["role"]), by_role)
    yield GaugeMetricFamily("tokenline_queued_requests", "Requests waiting at the broker", cluster.queued)

    workers = {f"{stage.host}:{stage.pid}": stage.worker for stage in cluster.stages if stage.worker}
    for family_type, table in [(GaugeMetricFamily, _WORKER_GAUGES), (CounterMetricFamily, _WORKER_COUNTERS)]:
        for field, (name, description) in table.items():
            by_worker = {label: getattr(worker, field) for label, worker in workers.items()}
            yield _with_samples(family_type(f"tokenline_{name}", description, labels=["worker"]), by_worker)
    description = "Whether the CUDA kernels failed their check at start-up"
    failed = GaugeMetricFamily("tokenline_self_check_failed", description, labels=["worker"])
    yield _with_samples(
        failed, {label: int(bool(worker.self_check_failure)) for label, worker in workers.items()}
    )


def _redis_metrics(totals: Totals) -> Iterator[Metric]:
    counts = Counter(totals.counts)
    description = "Requests that are queued, running or in the inbox; the figure to scale workers on"
    yield GaugeMetricFamily("tokenline_backlog_requests", description, totals.backlog)
    description = "What requests and results are charged for their memory in Redis"
    yield GaugeMetricFamily("tokenline_redis_used_bytes", description, totals.memory_used)
    yield GaugeMetricFamily("tokenline_redis_budget_bytes", "The most that may be", totals.memory_budget)

    requests = CounterMetricFamily("tokenline_requests", "Ended requests", labels=["state"])
    yield _with_samples(requests, {state: counts[f"ended:{state}"] for state in ENDED_STATES})

    errors = CounterMetricFamily("tokenline_errors", "Refusals and failures", labels=["code"])
    by_code = {name.removeprefix("error:"): counts[name] for name in counts if name.startswith("error:")}
    yield _with_samples(errors, by_code)

    for name, description in _TOTALS.items():
        yield CounterMetricFamily(f"tokenline_{name}", description, counts[name])

    for name, description in _HISTOGRAMS.items():
        buckets, total_seconds = _histogram(name, counts, totals.bounds)
        yield HistogramMetricFamily(f"tokenline_{name}_seconds", description, buckets, total_seconds)


def _histogram(name: str, counts: Counter[str], bounds: list[int]) -> tuple[list[tuple[str, int]], float]:
    """Redis has milliseconds and a count for each bucket; Prometheus wants seconds and running totals."""
    upper_bounds = [str(bound / 1000) for bound in bounds] + ["+Inf"]
    bucket_counts = [counts[f"{name}:{bound}"] for bound in [*bounds, "more"]]
    return list(zip(upper_bounds, accumulate(bucket_counts), strict=True)), counts[f"{name}:sum"] / 1000


def _card_metrics(broker: BrokerClient) -> list[Metric]:
    """Labels have the broker's name for each, which is the same on every gateway."""
    entries = broker.models.by_key if broker.models.cards else {}
    description = "The current version of each model and adapter"
    info = GaugeMetricFamily("tokenline_model_info", description, labels=["model", "base", "version"])
    ready = GaugeMetricFamily("tokenline_model_ready", "Whether its requests can be served", labels=["model"])
    description = "Requests waiting at the broker, with those of its adapters"
    queued = GaugeMetricFamily("tokenline_model_queued_requests", description, labels=["model"])
    for entry in entries.values():
        card = entry.card
        base = "" if card.base is None else entries[card.base].card.names[0]
        info.add_metric([card.names[0], base, card.version], 1)
        if card.base is None:
            ready.add_metric([card.names[0]], int(broker.is_ready(entry)))
            queued.add_metric([card.names[0]], card.queued)
    return [info, ready, queued]


def _redis_metrics_by_model(totals: Totals, names: dict[str, str]) -> Iterator[Metric]:
    """`names` is by key. An adapter's requests count for its base."""
    counts_by_model = {names[key]: Counter(each.counts) for key, each in totals.by_model.items()}
    description = "Requests that are queued or running"
    unfinished = GaugeMetricFamily("tokenline_model_unfinished_requests", description, labels=["model"])
    yield _with_samples(unfinished, {names[key]: each.unfinished for key, each in totals.by_model.items()})

    requests = CounterMetricFamily("tokenline_model_requests", "Ended requests", labels=["model", "state"])
    for model, counts in counts_by_model.items():
        for state in ENDED_STATES:
            requests.add_metric([model, state], counts[f"ended:{state}"])
    yield requests

    for name in _TOTALS_BY_MODEL:
        counter = CounterMetricFamily(f"tokenline_model_{name}", _TOTALS[name], labels=["model"])
        yield _with_samples(counter, {model: counts[name] for model, counts in counts_by_model.items()})

    for name, description in _HISTOGRAMS.items():
        histogram = HistogramMetricFamily(f"tokenline_model_{name}_seconds", description, labels=["model"])
        for model, counts in counts_by_model.items():
            histogram.add_metric([model], *_histogram(name, counts, totals.bounds))
        yield histogram


class _Collector:
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


def metrics_routes(service: RequestService) -> Router:
    router = Router()

    @router.get("/metrics", needs_key=False)
    async def metrics() -> Response:
        families = [*_cluster_metrics(service.broker.cluster_status), *_card_metrics(service.broker)]
        models = [card for card in service.models.cards or () if card.base is None]
        names = {card.key: card.names[0] for card in models[:MAX_COUNTED_MODELS]}
        if totals := await flush_error_counts(service.store, tuple(names)):
            families += [*_redis_metrics(totals), *_redis_metrics_by_model(totals, names)]
        text = generate_latest(_Collector(families))
        return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")

    return router
