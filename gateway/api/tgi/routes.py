"""POST /, /generate and /generate_stream, and GET /info."""

import time
from importlib.metadata import version
from typing import Any

from fastapi import Request as HttpRequest
from fastapi import Response

from gateway.api.tgi.bodies import GenerateBody
from gateway.api.tgi.errors import tgi_error_format
from gateway.api.tgi.renderer import TgiRenderer
from gateway.http.log_responses import FullResponse, SseResponse
from gateway.http.reading import read_json_body, resumable_submission
from gateway.http.routing import Router
from gateway.http.writing import json_response
from gateway.request_service import RequestService, random_seed
from gateway.streaming.subscription import Subscription
from tokenline.errors import Unavailable
from tokenline.protocol.events import Event
from tokenline.schemas.generation import MAX_CHOICES, MAX_N, MAX_STOPS
from tokenline.schemas.reading import parse_body


class _TimedResponse(FullResponse):
    """Times are as the gateway saw them, so the queue's runs up to the first token and includes prefill."""

    def __init__(
        self,
        subscription: Subscription,
        renderer: TgiRenderer,
        compute_headers: dict[str, str],
        started_at: float,
    ) -> None:
        super().__init__(subscription, renderer)
        self._compute_headers = compute_headers
        self._started_at = started_at

    def _extra_headers(self, done: Event) -> dict[str, str]:
        accepted_at = self._first_seen_at["accepted"]
        first_token_at = self._first_seen_at["token"]
        done_at = self._first_seen_at["done"]
        total_seconds = done_at - self._started_at
        decode_seconds = done_at - first_token_at
        usage = done["usage"]
        return self._compute_headers | {
            "x-total-time": _milliseconds(total_seconds),
            "x-validation-time": _milliseconds(accepted_at - self._started_at),
            "x-queue-time": _milliseconds(first_token_at - accepted_at),
            "x-inference-time": _milliseconds(decode_seconds),
            "x-time-per-token": _milliseconds(decode_seconds / usage["completion_tokens"]),
            "x-compute-time": f"{total_seconds:.6f}",
            "x-prompt-tokens": str(usage["prompt_tokens"]),
            "x-generated-tokens": str(usage["completion_tokens"]),
        }


def _milliseconds(seconds: float) -> str:
    return str(round(1000 * seconds))


def _info(service: RequestService) -> dict[str, Any]:
    settings = service.settings
    model = service.models.find(None)
    max_model_len = model.max_model_len
    if max_model_len is None:
        raise Unavailable("No worker is up to give the model's limits.")
    max_input_tokens = min(max_model_len - 1, model.max_input_tokens or max_model_len)
    roles = [stage.role for stage in service.broker.cluster_status.stages]
    return {
        "model_id": model.name,
        "model_sha": None,
        "model_pipeline_tag": "text-generation",
        "max_concurrent_requests": model.card.max_queue or settings.max_queue,
        "max_best_of": MAX_N,
        "max_stop_sequences": MAX_STOPS,
        "max_input_tokens": max_input_tokens,
        "max_input_length": max_input_tokens,
        "max_total_tokens": max_model_len,
        "validation_workers": roles.count("tokenizer"),
        "max_client_batch_size": MAX_CHOICES,
        "router": "tokenline",
        "version": version("tokenline"),
        "sha": None,
        "docker_label": None,
    }


def tgi_routes(service: RequestService) -> Router:
    router = Router(error_format=tgi_error_format)

    async def generate(http: HttpRequest, *, streamed: bool = False, at_root: bool = False) -> Response:
        """At the root the body says whether to stream, the text includes the prompt, and it is in a list."""
        started_at = time.monotonic()
        content = await read_json_body(http)
        body = parse_body(GenerateBody, content)
        if at_root:
            streamed = body.stream
        request = body.to_request(random_seed(), streamed)
        submission = resumable_submission(http, content, request, body.parameters.adapter_id)
        subscription = await service.submit(submission)
        renderer = TgiRenderer(body, at_root)
        headers = {
            "x-compute-type": min((worker.backend for worker in service.broker.workers), default="cpu"),
            "x-compute-characters": str(len(body.inputs)),
        }
        if streamed:
            return SseResponse(subscription, renderer, submission.resume_after, extra_headers=headers)
        return _TimedResponse(subscription, renderer, headers, started_at)

    @router.post("/", body=GenerateBody, resumable=True)
    async def either(http: HttpRequest) -> Response:
        return await generate(http, at_root=True)

    @router.post("/generate", body=GenerateBody, resumable=True)
    async def plain(http: HttpRequest) -> Response:
        return await generate(http, streamed=False)

    @router.post("/generate_stream", body=GenerateBody, resumable=True)
    async def stream(http: HttpRequest) -> Response:
        return await generate(http, streamed=True)

    @router.get("/info")
    async def info() -> Response:
        return json_response(_info(service))

    return router
