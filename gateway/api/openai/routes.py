"""/v1/chat/completions, /v1/completions and /v1/models."""

import time
from datetime import UTC, datetime
from typing import Any

from fastapi import Request as HttpRequest
from fastapi import Response

from gateway.api.openai.bodies import ChatBody, CompletionBody
from gateway.api.openai.renderers import ChatRenderer, CompletionRenderer, OpenAIRenderer, ReplyOptions
from gateway.http.log_responses import FullResponse, SseResponse
from gateway.http.reading import read_json_body, resumable_submission
from gateway.http.routing import Router
from gateway.http.writing import json_response
from gateway.request_service import RequestService, random_seed
from tokenline.schemas.generation import check_model
from tokenline.schemas.reading import parse_body


def openai_routes(service: RequestService) -> Router:
    router = Router("/v1")
    model = service.settings.model_name
    model_names = service.settings.model_names
    created = int(time.time())

    def model_card(name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "tokenline",
            "root": service.settings.model,
            "parent": None,
            # None until a worker has loaded the model.
            "max_model_len": service.broker.max_model_len,
            # Anthropic's SDK reads the same route.
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
            "lifecycle": "active",
        }

    async def generate(
        http: HttpRequest, body_type: type[ChatBody | CompletionBody], renderer_type: type[OpenAIRenderer]
    ) -> Response:
        content = await read_json_body(http)
        body = parse_body(body_type, content)
        submission = resumable_submission(http, content, body.to_request(model_names, random_seed()))
        subscription = await service.submit(submission)
        options = ReplyOptions(
            continuous_usage=body.stream and body.stream_options.continuous_usage_stats,
            return_token_ids=body.return_token_ids,
            include_reasoning=body.include_reasoning,
            sampling=submission.request.sampling,
        )
        renderer = renderer_type(subscription.request_id, model, body.stream_options.include_usage, options)
        if not body.stream:
            return FullResponse(subscription, renderer)
        resubscribe = None if renderer.needs_every_token else service.subscribe
        return SseResponse(subscription, renderer, submission.resume_after, resubscribe=resubscribe)

    @router.post("/chat/completions", body=ChatBody, resumable=True)
    async def chat_completions(http: HttpRequest) -> Response:
        return await generate(http, ChatBody, ChatRenderer)

    @router.post("/completions", body=CompletionBody, resumable=True)
    async def completions(http: HttpRequest) -> Response:
        return await generate(http, CompletionBody, CompletionRenderer)

    @router.get("/models")
    async def models() -> Response:
        page = {"has_more": False, "first_id": model_names[0], "last_id": model_names[-1]}
        return json_response({"object": "list", "data": [model_card(name) for name in model_names]} | page)

    @router.get("/models/{name:path}")
    async def one_model(name: str) -> Response:
        check_model(name, model_names)
        return json_response(model_card(name if name in model_names else model))

    return router
