"""/tokenize and /detokenize, in vLLM's shapes.

TGI has a /tokenize too, told apart only by its body. So this module sits above the dialects.
"""

from fastapi import Request as HttpRequest
from fastapi import Response

from gateway.api.tgi.errors import tgi_error_format
from gateway.api.tgi.tokenize import tokenize_as_tgi
from gateway.http.errors import set_error_format
from gateway.http.reading import read_json_body
from gateway.http.routing import Router
from gateway.http.writing import json_response
from gateway.request_service import RequestService
from tokenline.schemas.chat import Messages, TemplateFields
from tokenline.schemas.generation import TokenId, check_model
from tokenline.schemas.reading import StrictModel, parse_body


class TokenizeBody(TemplateFields):
    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None


class DetokenizeBody(StrictModel):
    model: str | None = None
    tokens: list[TokenId]


def tokenize_routes(service: RequestService) -> Router:
    router = Router()
    broker = service.broker

    @router.post("/tokenize", body=TokenizeBody)
    async def tokenize(http: HttpRequest) -> Response:
        content = await read_json_body(http)
        if "inputs" in content:
            set_error_format(http.scope, tgi_error_format)
            return await tokenize_as_tgi(broker, content)
        body = parse_body(TokenizeBody, content)
        check_model(body.model, service.settings.model)
        chat = body.to_chat_if_given(body.messages, has_prompt=body.prompt is not None)
        add_special_tokens = body.add_special_tokens
        if add_special_tokens is None:
            # A chat template writes its own.
            add_special_tokens = chat is None
        result = await broker.call_tokenizer(chat or body.prompt or "", add_special_tokens)
        token_ids = result.token_ids
        return json_response(
            {"count": len(token_ids), "max_model_len": broker.max_model_len, "tokens": token_ids}
        )

    @router.post("/detokenize", body=DetokenizeBody)
    async def detokenize(http: HttpRequest) -> Response:
        body = parse_body(DetokenizeBody, await read_json_body(http))
        check_model(body.model, service.settings.model)
        result = await broker.call_tokenizer(tuple(body.tokens))
        return json_response({"prompt": result.text})

    return router
