"""The native API: submit now, then read, follow or cancel from anywhere."""

from typing import Any

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest

from gateway.http import json_response, read_content, submission_of
from gateway.request_service import RequestService, parse_event_id, random_seed
from gateway.streaming.delivery import Acceptance, EventStream
from tokenline.errors import InvalidRequest, TokenlineError
from tokenline.protocol.events import Choice, Transcript, error_event
from tokenline.schemas.native import NativeBody
from tokenline.schemas.reading import parse_body
from tokenline.store.operations import ENDED_STATES


class AsLogged:
    def frames(self, data: bytes) -> list[str]:
        return [data.decode()]

    def failure(self, error: TokenlineError) -> str:
        return error_event(error.to_record())


def _shown(index: int, choice: Choice) -> dict[str, Any]:
    always = {
        "index": index,
        "text": choice.text,
        "token_ids": choice.token_ids,
        "finish_reason": choice.finish_reason,
    }
    sometimes = {
        "score": choice.score,
        "reasoning": choice.reasoning or None,
        "tool_calls": choice.tool_calls or None,
    }
    return always | {name: value for name, value in sometimes.items() if value is not None}


def _cursor(http: HttpRequest, request_id: str) -> int:
    # A browser that reconnects keeps its first URL, so the header is the newer of the two.
    if header := http.headers.get("last-event-id"):
        owner, after = parse_event_id(header)
        if owner not in ("", request_id):
            raise InvalidRequest("Last-Event-ID belongs to another request.", "Last-Event-ID")
        return after
    text = http.query_params.get("after", "0")
    if not (text.isascii() and text.isdigit() and len(text) <= 12):
        raise InvalidRequest("`after` must be an event's number.", "after")
    return int(text)


def native_routes(desk: RequestService) -> APIRouter:
    router = APIRouter(prefix="/v1/requests")

    async def describe(request_id: str, status: int = 200) -> Response:
        state, events, _ = await desk.read(request_id)
        transcript = Transcript.of(events)
        choices = [_shown(index, choice) for index, choice in enumerate(transcript.choices)]
        error = transcript.error and vars(transcript.error.to_record())
        content = {
            "id": request_id,
            "state": state,
            "choices": choices,
            "usage": transcript.usage,
            "error": error,
        }
        return json_response(content, status, request_id)

    @router.post("")
    async def submit(http: HttpRequest) -> Response:
        content = await read_content(http)
        request = parse_body(NativeBody, content).to_request(desk.settings.model, random_seed())
        follower = await desk.submit(submission_of(http, content, request))
        return Acceptance(desk, follower, lambda: describe(follower.request_id, 202))

    @router.get("/{request_id}")
    async def read(request_id: str) -> Response:
        await desk.renew(request_id)
        return await describe(request_id)

    @router.get("/{request_id}/events")
    async def events(request_id: str, http: HttpRequest) -> Response:
        after = _cursor(http, request_id)
        record = await desk.renew(request_id)
        if record.state in ENDED_STATES and after == record.event_count:
            # The one answer that stops an EventSource from reconnecting.
            return Response(status_code=204)
        return EventStream(
            desk, await desk.attach(request_id, after), AsLogged(), after, await_acceptance=False
        )

    @router.post("/{request_id}/cancel")
    async def cancel(request_id: str) -> Response:
        await desk.cancel(request_id)
        return await describe(request_id)

    @router.delete("/{request_id}")
    async def erase(request_id: str) -> Response:
        await desk.erase(request_id)
        return json_response({"id": request_id, "deleted": True})

    return router
