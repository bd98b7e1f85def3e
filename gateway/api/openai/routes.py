"""/v1/chat/completions, /v1/completions and /v1/models."""

import time

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest

from gateway.api.openai.bodies import ChatBody, CompletionBody
from gateway.api.openai.replies import ChatReply, CompletionReply, Reply
from gateway.http import json_response, read_content, submission_of
from gateway.request_service import RequestService, random_seed
from gateway.streaming.delivery import EventStream, WholeReply
from tokenline.schemas.generation import check_model
from tokenline.schemas.reading import parse_body


def openai_routes(desk: RequestService) -> APIRouter:
    router = APIRouter(prefix="/v1")
    model = desk.settings.model
    card = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "tokenline"}

    async def generate(
        http: HttpRequest, kind: type[ChatBody | CompletionBody], style: type[Reply]
    ) -> Response:
        content = await read_content(http)
        body = parse_body(kind, content)
        submission = submission_of(http, content, body.to_request(model, random_seed()))
        follower = await desk.submit(submission)
        reply = style(follower.request_id, model, body.stream_options.include_usage)
        if not body.stream:
            return WholeReply(desk, follower, reply.whole)
        return EventStream(desk, follower, reply, submission.after)

    @router.post("/chat/completions")
    async def chat_completions(http: HttpRequest) -> Response:
        return await generate(http, ChatBody, ChatReply)

    @router.post("/completions")
    async def completions(http: HttpRequest) -> Response:
        return await generate(http, CompletionBody, CompletionReply)

    @router.get("/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @router.get("/models/{name:path}")
    async def one_model(name: str) -> Response:
        check_model(name, model)
        return json_response(card)

    return router
