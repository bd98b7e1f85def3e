"""Health and status, answered from the last heartbeat and so never slow."""

from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Response

from gateway.http import json_response
from gateway.request_service import RequestService
from tokenline.protocol.messages import StageStatus

_PUBLIC_NAMES = {"draft_tokens": "guessed_tokens", "accepted_draft_tokens": "right_guesses"}


def _rows(stages: tuple[StageStatus, ...]) -> list[dict[str, Any]]:
    """One for each process, so a worker has one for each rank."""
    rows: list[dict[str, Any]] = []
    groups = 0
    for stage in stages:
        if stage.worker is None:
            rows.append(
                {"role": stage.role, "pid": stage.pid, "host": stage.host, "requests": stage.requests}
            )
            continue
        shared = {_PUBLIC_NAMES.get(name, name): value for name, value in asdict(stage.worker).items()}
        shared["requests"] = stage.requests
        rows += [{"role": stage.role, "group": groups, **rank, **shared} for rank in shared.pop("ranks")]
        groups += 1
    return rows


def health_routes(desk: RequestService) -> APIRouter:
    router = APIRouter()
    release = version("tokenline")

    @router.get("/health")
    async def health() -> Response:
        if missing := desk.cluster.status.missing:
            return json_response({"status": "unavailable", "missing": missing}, 503)
        return json_response({"status": "ok"})

    @router.get("/health/live")
    async def live() -> Response:
        return json_response({"status": "ok"})

    @router.get("/v1/status")
    async def status() -> Response:
        cluster = desk.cluster.status
        workers = [stage.worker for stage in cluster.stages if stage.worker]
        # Back ends round differently, so a request that moves between two of them may change.
        one_backend = len({worker.backend for worker in workers}) == 1
        return json_response(
            {
                "version": release,
                "model": desk.settings.model,
                "ready": not cluster.missing,
                "missing": cluster.missing,
                "deterministic": one_backend and all(worker.deterministic for worker in workers),
                "queued": cluster.queued,
                "stages": _rows(cluster.stages),
            }
        )

    return router
