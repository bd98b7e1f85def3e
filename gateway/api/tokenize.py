"""/tokenize and /detokenize, in vLLM's shapes. TGI has a /tokenize too, told apart by its body."""

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest

from gateway.api.tgi.routes import tokenize_as_tgi
from gateway.http import json_response, read_content
from gateway.request_service import RequestService
from tokenline.schemas.chat import Messages, TemplateFields
from tokenline.schemas.generation import TokenId, check_model
from tokenline.schemas.reading import Strict, parse_body


class TokenizeBody(TemplateFields):
    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None


class DetokenizeBody(Strict):
    model: str | None = None
    tokens: list[TokenId]


def token_routes(desk: RequestService) -> APIRouter:
    router = APIRouter()

    @router.post("/tokenize")
    async def tokenize(http: HttpRequest) -> Response:
        content = await read_content(http)
        if "inputs" in content:
            return await tokenize_as_tgi(desk, http, content)
        body = parse_body(TokenizeBody, content)
        check_model(body.model, desk.settings.model)
        chat = body.chat_if_given(body.messages, body.prompt is not None)
        special = chat is None if body.add_special_tokens is None else body.add_special_tokens
        ids = (await desk.cluster.look_up(chat or body.prompt or "", special)).token_ids
        return json_response(
            {"count": len(ids), "max_model_len": desk.cluster.max_sequence_tokens, "tokens": ids}
        )

    @router.post("/detokenize")
    async def detokenize(http: HttpRequest) -> Response:
        body = parse_body(DetokenizeBody, await read_content(http))
        check_model(body.model, desk.settings.model)
        return json_response({"prompt": (await desk.cluster.look_up(tuple(body.tokens))).text})

    return router
