"""The native API: submit now, then read, stream or cancel from anywhere."""

from functools import partial

from fastapi import Request as HttpRequest
from fastapi import Response

from gateway.api.native.renderer import NativeStreamRenderer, SnapshotRenderer
from gateway.http.accepted import Origin, parse_event
from gateway.http.log_responses import AcceptedResponse, DeferredResponse, SseResponse
from gateway.http.reading import read_json_body, resumable_submission
from gateway.http.routing import Router
from gateway.http.snapshots import read_snapshot
from gateway.http.spool import Spool
from gateway.http.writing import json_response, long_json_response
from gateway.request_service import RequestService, random_seed
from gateway.streaming.sse import parse_event_id
from tokenline.errors import InvalidRequest
from tokenline.schemas.field_policy import field_policy
from tokenline.schemas.generation import ANY_MODEL
from tokenline.schemas.native import NativeBody
from tokenline.schemas.reading import parse_body
from tokenline.store.operations import ENDED_STATES


def _resume_after(http: HttpRequest, request_id: str) -> int:
    # A browser that reconnects keeps its first URL, so the header is the newer of the two.
    if header := http.headers.get("last-event-id"):
        event_id = parse_event_id(header)
        if event_id.request_id not in ("", request_id):
            raise InvalidRequest("Last-Event-ID belongs to another request.", "Last-Event-ID")
        return event_id.number
    text = http.query_params.get("after", "0")
    if not (text.isascii() and text.isdigit() and len(text) <= 12):
        raise InvalidRequest("`after` must be an event's number.", "after")
    return int(text)


def native_routes(service: RequestService) -> Router:
    router = Router("/v1/requests")

    async def snapshot_response(request_id: str, spool: Spool, status: int = 200) -> Response:
        first_page = await service.read_page(request_id)
        renderer = SnapshotRenderer(spool, request_id, first_page.state)
        await read_snapshot(service, request_id, first_page, renderer.apply)
        response = await long_json_response(renderer.body(), status, request_id)
        response.headers.update(renderer.origin.headers)
        return response

    @router.post("", body=NativeBody, resumable=True)
    async def submit(http: HttpRequest) -> Response:
        content = await read_json_body(http)
        with field_policy(None):
            body = parse_body(NativeBody, content)
        request = body.to_request(ANY_MODEL, random_seed())
        subscription = await service.submit(resumable_submission(http, content, request, body.model))
        return AcceptedResponse(subscription, partial(snapshot_response, subscription.request_id, status=202))

    @router.get("/{request_id}")
    async def read(request_id: str) -> Response:
        await service.renew(request_id)
        return DeferredResponse(partial(snapshot_response, request_id))

    @router.get("/{request_id}/events", query={"after": "integer"})
    async def events(request_id: str, http: HttpRequest) -> Response:
        after = _resume_after(http, request_id)
        renewal = await service.renew(request_id)
        if renewal.state in ENDED_STATES and after == renewal.event_count:
            # The one answer that stops an EventSource from reconnecting.
            return Response(status_code=204)
        page = await service.read_page(request_id, count=1)
        origin = Origin().after(parse_event(page.events[0])) if page.events else Origin()
        subscription = await service.subscribe(request_id, after)
        return SseResponse(
            subscription,
            NativeStreamRenderer(),
            after,
            wait_until_accepted=False,
            extra_headers=origin.headers,
        )

    @router.post("/{request_id}/cancel")
    async def cancel(request_id: str) -> Response:
        await service.cancel(request_id)
        return DeferredResponse(partial(snapshot_response, request_id))

    @router.delete("/{request_id}")
    async def erase(request_id: str) -> Response:
        await service.erase(request_id)
        return json_response({"id": request_id, "deleted": True})

    return router
