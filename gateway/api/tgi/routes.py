"""POST /, /generate, /generate_stream, /tokenize and GET /info."""

import time
from importlib.metadata import version
from itertools import accumulate
from typing import Any

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest

from gateway.api.tgi.bodies import GenerateBody
from gateway.api.tgi.replies import Reply, tgi_error
from gateway.http import json_response, read_content, submission_of, word_errors
from gateway.request_service import RequestService, random_seed
from gateway.streaming.delivery import EventStream, WholeReply
from tokenline.errors import Unavailable
from tokenline.protocol.events import Event
from tokenline.schemas.generation import MAX_CHOICES, MAX_N, MAX_STOPS
from tokenline.schemas.reading import parse_body


def _timing_headers(started: float, seen_at: dict[str, float], usage: dict[str, int]) -> dict[str, str]:
    """As the gateway saw them, so the queue's time runs up to the first token and includes prefill."""
    accepted, first, done = seen_at["accepted"], seen_at["token"], seen_at["done"]
    seconds = {
        "x-total-time": done - started,
        "x-validation-time": accepted - started,
        "x-queue-time": first - accepted,
        "x-inference-time": done - first,
        "x-time-per-token": (done - first) / usage["completion_tokens"],
    }
    return {name: str(round(1000 * value)) for name, value in seconds.items()} | {
        "x-compute-time": f"{done - started:.6f}",
        "x-prompt-tokens": str(usage["prompt_tokens"]),
        "x-generated-tokens": str(usage["completion_tokens"]),
    }


async def tokenize_as_tgi(desk: RequestService, http: HttpRequest, content: dict[str, Any]) -> Response:
    word_errors(http, tgi_error)
    body = parse_body(GenerateBody, content)
    found = await desk.cluster.look_up(body.inputs, add_special_tokens=True, with_spans=True)
    offsets = list(accumulate(map(len, map(str.encode, body.inputs)), initial=0))
    tokens = [
        {"id": token, "text": body.inputs[start:stop], "start": offsets[start], "stop": offsets[stop]}
        for token, (start, stop) in zip(found.token_ids, found.spans, strict=True)
    ]
    return json_response(tokens[-(body.parameters.truncate or 0) :])


def tgi_routes(desk: RequestService) -> APIRouter:
    router, settings = APIRouter(), desk.settings

    async def generate(http: HttpRequest, streamed: bool | None) -> Response:
        """With `streamed` left to the body, this is POST /, which has habits of its own."""
        word_errors(http, tgi_error)
        started, at_root, content = time.monotonic(), streamed is None, await read_content(http)
        body = parse_body(GenerateBody, content)
        streamed = body.stream if streamed is None else streamed
        submission = submission_of(http, content, body.to_request(settings.model, random_seed(), streamed))
        follower, reply = await desk.submit(submission), Reply(body, full_text_by_default=at_root)
        backends = [stage.worker.backend for stage in desk.cluster.status.stages if stage.worker]
        headers = {
            "x-compute-type": min(backends, default="cpu"),
            "x-compute-characters": str(len(body.inputs)),
        }

        def render(events: list[Event]) -> object:
            headers.update(_timing_headers(started, whole.seen_at, events[-1]["usage"]))
            return [reply.whole(events)] if at_root else reply.whole(events)

        whole = WholeReply(desk, follower, render)
        delivery = EventStream(desk, follower, reply, submission.after) if streamed else whole
        delivery.extra_headers = headers
        return delivery

    @router.post("/")
    async def either(http: HttpRequest) -> Response:
        return await generate(http, None)

    @router.post("/generate")
    async def plain(http: HttpRequest) -> Response:
        return await generate(http, False)

    @router.post("/generate_stream")
    async def stream(http: HttpRequest) -> Response:
        return await generate(http, True)

    @router.get("/info")
    async def info(http: HttpRequest) -> Response:
        word_errors(http, tgi_error)
        if (total := desk.cluster.max_sequence_tokens) is None:
            raise Unavailable("No worker is up to give the model's limits.")
        longest_input = min(total - 1, settings.max_input_tokens or total)
        return json_response(
            {
                "model_id": settings.model,
                "model_sha": None,
                "model_pipeline_tag": "text-generation",
                "max_concurrent_requests": settings.max_queue,
                "max_best_of": MAX_N,
                "max_stop_sequences": MAX_STOPS,
                "max_input_tokens": longest_input,
                "max_input_length": longest_input,
                "max_total_tokens": total,
                "validation_workers": sum(stage.role == "tokenizer" for stage in desk.cluster.status.stages),
                "max_client_batch_size": MAX_CHOICES,
                "router": "tokenline",
                "version": version("tokenline"),
                "sha": None,
                "docker_label": None,
            }
        )

    return router
