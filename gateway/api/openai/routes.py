"""/v1/chat/completions, /v1/completions and /v1/models."""

from fastapi import Request as HttpRequest
from fastapi import Response

from gateway.api.openai.bodies import ChatBody, CompletionBody
from gateway.api.openai.model_objects import model_object
from gateway.api.openai.renderers import ChatRenderer, CompletionRenderer, OpenAIRenderer, ReplyOptions
from gateway.http.log_responses import FullResponse, SseResponse
from gateway.http.reading import read_json_body, resumable_submission
from gateway.http.routing import Router
from gateway.http.writing import json_response
from gateway.request_service import RequestService, random_seed
from tokenline.schemas.generation import ANY_MODEL
from tokenline.schemas.reading import parse_body


def openai_routes(service: RequestService) -> Router:
    router = Router("/v1")

    async def generate(
        http: HttpRequest, body_type: type[ChatBody | CompletionBody], renderer_type: type[OpenAIRenderer]
    ) -> Response:
        content = await read_json_body(http)
        body = parse_body(body_type, content)
        submission = resumable_submission(
            http, content, body.to_request(ANY_MODEL, random_seed()), body.model
        )
        subscription = await service.submit(submission)
        options = ReplyOptions(
            continuous_usage=body.stream and body.stream_options.continuous_usage_stats,
            return_token_ids=body.return_token_ids,
            include_reasoning=body.include_reasoning,
            sampling=submission.request.sampling,
        )
        renderer = renderer_type(
            subscription.request_id, subscription.model_name, body.stream_options.include_usage, options
        )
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

    @router.get("/models", keys="either")
    async def models() -> Response:
        by_name = service.models.by_name
        page = {
            "has_more": False,
            "first_id": next(iter(by_name), None),
            "last_id": next(reversed(by_name), None),
        }
        objects = [model_object(service, name, entry) for name, entry in by_name.items()]
        return json_response({"object": "list", "data": objects} | page)

    @router.get("/models/{name:path}", keys="either")
    async def one_model(name: str) -> Response:
        entry = await service.models.resolve(name)
        return json_response(
            model_object(service, name if name in service.models.by_name else entry.name, entry)
        )

    return router
