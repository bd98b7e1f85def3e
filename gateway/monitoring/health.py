"""Health and status, answered from the last heartbeat and the last write to Redis, and so never slow."""

from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from fastapi import Response

from gateway.http.routing import Router
from gateway.http.writing import json_response
from gateway.monitoring.model_status import model_statuses, worker_models
from gateway.request_service import RequestService
from tokenline.protocol.messages import ClusterStatus, StageStatus

# Fields of a worker's status that /v1/status has under another name.
_PUBLIC_NAMES = {"draft_tokens": "guessed_tokens", "accepted_draft_tokens": "right_guesses"}
# Those that are only for the broker.
_PRIVATE_FIELDS = ("adapters", "estimated_prefill_rate", "is_stored", "launch_id", "source")


def _processes(
    stages: tuple[StageStatus, ...], models: dict[str, dict[str, str | None]]
) -> list[dict[str, Any]]:
    """A worker has an entry for each of its ranks."""
    processes: list[dict[str, Any]] = []
    group = 0
    for stage in stages:
        if stage.worker is None:
            processes.append(
                {"role": stage.role, "pid": stage.pid, "host": stage.host, "requests": stage.requests}
            )
            continue
        worker = {_PUBLIC_NAMES.get(name, name): value for name, value in asdict(stage.worker).items()}
        for name in _PRIVATE_FIELDS:
            del worker[name]
        worker |= models.get(stage.fingerprint, {"model": None, "version": None})
        worker["fingerprint"] = stage.fingerprint
        worker["requests"] = stage.requests
        ranks = worker.pop("ranks")
        processes += [{"role": stage.role, "group": group, **rank, **worker} for rank in ranks]
        group += 1
    return processes


def _problems(cluster: ClusterStatus, service: RequestService) -> dict[str, str]:
    problems = {"redis": cluster.store_error} if cluster.store_error else {}
    if "model" in cluster.missing:
        problems["model_mismatch"] = service.broker.served_model.problem
    return problems


def health_routes(service: RequestService) -> Router:
    router = Router()
    release = version("tokenline")

    @router.get("/health", needs_key=False)
    async def health() -> Response:
        cluster = service.broker.cluster_status
        if cluster.missing:
            body = {"status": "unavailable", "missing": cluster.missing}
            return json_response(body | _problems(cluster, service), 503)
        return json_response({"status": "ok"})

    @router.get("/health/live", needs_key=False)
    async def live() -> Response:
        return json_response({"status": "ok"})

    @router.get("/v1/status", keys="either")
    async def status() -> Response:
        cluster = service.broker.cluster_status
        workers = [stage.worker for stage in cluster.stages if stage.worker]
        # With several for one version, a reply depends on the worker that it begins on.
        numerics = {(each.fingerprint, each.worker.exact_numerics) for each in cluster.stages if each.worker}
        one_numerics = 0 < len(numerics) == len(dict(numerics))
        return json_response(
            {
                "version": release,
                "model": service.models.name_in_replies(None),
                "ready": not cluster.missing,
                "missing": cluster.missing,
                **_problems(cluster, service),
                "deterministic": one_numerics and all(worker.deterministic for worker in workers),
                "queued": cluster.queued,
                "models": model_statuses(service.broker),
                "stages": _processes(cluster.stages, worker_models(service.broker)),
            }
        )

    return router
