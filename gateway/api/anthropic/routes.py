"""/v1/messages and /v1/messages/count_tokens."""

from fastapi import Request as HttpRequest
from fastapi import Response
from starlette.datastructures import Headers
from starlette.types import Scope

from gateway.api.anthropic.bodies import CountTokensBody, MessagesBody
from gateway.api.anthropic.errors import anthropic_error_format
from gateway.api.anthropic.renderers import MessageRenderer, MessageStreamRenderer
from gateway.auth import current_caller
from gateway.http.log_responses import FullResponse, SseResponse
from gateway.http.reading import read_json_body, resumable_submission
from gateway.http.routing import Router
from gateway.http.writing import json_response
from gateway.request_service import RequestService, random_seed
from gateway.turns import take_turn_if_large
from tokenline.protocol.request import Chat
from tokenline.protocol.token_ids import unpack_token_ids
from tokenline.schemas.generation import ANY_MODEL
from tokenline.schemas.reading import parse_body

_PREFIX = "/v1/messages"


def _is_anthropic_call(scope: Scope) -> bool:
    path = scope["path"]
    if path.startswith("/v1/models"):
        # Shared with OpenAI's clients.
        return "anthropic-version" in Headers(scope=scope)
    return bool(path == _PREFIX or path.startswith(f"{_PREFIX}/"))


def anthropic_routes(service: RequestService) -> Router:
    router = Router(
        _PREFIX, anthropic_error_format, claims=_is_anthropic_call, request_id_header="request-id"
    )

    @router.post("", body=MessagesBody, resumable=True)
    async def messages(http: HttpRequest) -> Response:
        content = await read_json_body(http)
        body = parse_body(MessagesBody, content)
        await take_turn_if_large()
        submission = resumable_submission(
            http, content, body.to_request(ANY_MODEL, random_seed()), body.model
        )
        subscription = await service.submit(submission)
        reply = (subscription.request_id, subscription.model_name, body.max_tokens)
        if body.stream:
            return SseResponse(subscription, MessageStreamRenderer(*reply), submission.resume_after)
        return FullResponse(subscription, MessageRenderer(*reply))

    @router.post("/count_tokens", body=CountTokensBody)
    async def count_tokens(http: HttpRequest) -> Response:
        body = parse_body(CountTokensBody, await read_json_body(http))
        await take_turn_if_large()
        (chat,) = body.to_request(ANY_MODEL, random_seed()).prompts
        assert isinstance(chat, Chat)
        model = await service.models.resolve(body.model)
        # A chat template writes its own special tokens.
        result = await service.broker.call_tokenizer(
            chat, False, tenant=current_caller.get().tenant, model=model
        )
        return json_response({"input_tokens": len(unpack_token_ids(result.token_ids))})

    return router
