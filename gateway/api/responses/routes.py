"""/v1/responses: create, retrieve, resume, cancel and delete."""

import time
from dataclasses import replace
from functools import partial

from fastapi import Request as HttpRequest
from fastapi import Response

from gateway.api.responses.bodies import ResponseBody
from gateway.api.responses.items import Message
from gateway.api.responses.references import resolve_references
from gateway.api.responses.renderer import ResponseRenderer
from gateway.api.responses.stored import (
    encode_dialect_state,
    load_history,
    load_response,
    render_response,
    request_id_of,
)
from gateway.http.log_responses import AcceptedResponse, DeferredResponse, FullResponse, SseResponse
from gateway.http.reading import read_json_body, resumable_submission
from gateway.http.routing import Router
from gateway.http.spool import Spool
from gateway.http.writing import json_response, long_json_response
from gateway.request_service import RequestService, random_seed
from gateway.turns import take_turn_if_large
from tokenline.errors import InvalidRequest
from tokenline.schemas.generation import ANY_MODEL
from tokenline.schemas.reading import parse_body


def _starting_after(http: HttpRequest) -> int:
    text = http.query_params.get("starting_after", "-1")
    if not (text.removeprefix("-").isdecimal() and len(text) <= 12):
        raise InvalidRequest("`starting_after` must be a sequence number.", "starting_after")
    return int(text)


def responses_routes(service: RequestService) -> Router:
    router = Router("/v1/responses")

    async def snapshot_response(response_id: str, spool: Spool) -> Response:
        response = await render_response(service, response_id, spool)
        return await long_json_response(response, request_id=request_id_of(response_id))

    @router.post("", body=ResponseBody, resumable=True)
    async def create(http: HttpRequest) -> Response:
        content = await read_json_body(http)
        body = parse_body(ResponseBody, content)
        history: list[Message] = []
        previous_model = None
        if body.previous_response_id is not None:
            history, previous_model = await load_history(service, body.previous_response_id, body.input)
        body = body.with_input(await resolve_references(service, body.input_items()))
        conversation = body.conversation(history)
        native = body.to_native(conversation)
        await take_turn_if_large()
        request = native.to_request(ANY_MODEL, random_seed())
        # A conversation stays with its model unless it names another.
        model = native.model or previous_model
        if service.models.get(model) is None:
            await service.models.wait_for_cards()
        own_fields = {"model": service.models.name_in_replies(model), "created_at": int(time.time())}
        echoed_fields = body.echoed_fields(native) | own_fields
        submission = resumable_submission(http, content, request, model)
        submission = replace(submission, dialect_state=encode_dialect_state(echoed_fields, conversation))
        subscription = await service.submit(submission)
        request_id = subscription.request_id
        if submission.last_event_id or submission.idempotency_key:
            # This may be a retry, which must repeat the first try's `model` and `created_at`.
            try:
                stored = await load_response(service, request_id, even_if_unstored=True)
            except BaseException:
                subscription.close()
                raise
            echoed_fields = stored.echoed_fields
        if body.stream:
            renderer = ResponseRenderer(request_id, echoed_fields)
            return SseResponse(subscription, renderer, submission.resume_after)
        if native.background:
            return AcceptedResponse(subscription, partial(snapshot_response, request_id))
        return FullResponse(subscription, ResponseRenderer(request_id, echoed_fields))

    @router.get("/{response_id}", query={"stream": "boolean", "starting_after": "integer"})
    async def retrieve(response_id: str, http: HttpRequest) -> Response:
        request_id = request_id_of(response_id)
        await service.renew(request_id)
        if http.query_params.get("stream", "").lower() not in ("true", "1"):
            return DeferredResponse(partial(snapshot_response, response_id))
        starting_after = _starting_after(http)
        stored = await load_response(service, response_id)
        renderer = ResponseRenderer(request_id, stored.echoed_fields, starting_after)
        subscription = await service.subscribe(request_id)
        return SseResponse(subscription, renderer, after=0, wait_until_accepted=False)

    @router.post("/{response_id}/cancel")
    async def cancel(response_id: str) -> Response:
        # Raises for a request that is not a stored response.
        await load_response(service, response_id)
        await service.cancel(request_id_of(response_id))
        return DeferredResponse(partial(snapshot_response, response_id))

    @router.delete("/{response_id}")
    async def delete(response_id: str) -> Response:
        await load_response(service, response_id, even_if_unstored=True)
        await service.erase(request_id_of(response_id))
        return json_response({"id": response_id, "object": "response", "deleted": True})

    return router
