"""/v1/responses: create, retrieve, resume, cancel and delete."""

import json
import time
from dataclasses import replace

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest

from gateway.api.responses.bodies import Item, ResponseBody, add_items
from gateway.api.responses.replay import PREFIX, Replay
from gateway.http import json_response, read_content, submission_of
from gateway.request_service import RequestService, random_seed
from gateway.streaming.delivery import Acceptance, EventStream, WholeReply
from tokenline.errors import InvalidRequest, NotFound
from tokenline.protocol.events import Event, compact_json
from tokenline.schemas.reading import parse_body
from tokenline.store.operations import ENDED_STATES


def _replayed(request_id: str, echoed: Item, events: list[Event], state: str = "") -> Item:
    replay = Replay(request_id, echoed, starting_after=2**63)
    for event in events:
        replay.take(event)
    return replay.response | {"status": "queued"} if state in ("queued", "paused") else replay.response


def responses_routes(desk: RequestService) -> APIRouter:
    router = APIRouter(prefix="/v1/responses")

    async def load(response_id: str, even_unstored: bool = False) -> tuple[Item, Item]:
        """The response as it stands, and the note that was stored with it."""
        request_id = response_id.removeprefix(PREFIX)
        state, events, raw_note = await desk.read(request_id)
        note = json.loads(raw_note) if raw_note else None
        if not note or not (even_unstored or note["echoed"]["store"] or note["echoed"]["background"]):
            raise NotFound(f"There is no stored response {response_id[:128]}.")
        note["ended"] = state in ENDED_STATES
        return _replayed(request_id, note["echoed"], events, state), note

    async def show(response_id: str) -> Response:
        return json_response((await load(response_id))[0], request_id=response_id.removeprefix(PREFIX))

    async def history(response_id: str | None) -> list[Item]:
        if response_id is None:
            return []
        response, note = await load(response_id)
        if not note["ended"]:
            raise InvalidRequest("The previous response has not ended yet.", "previous_response_id")
        return add_items(note["conversation"], response["output"])

    @router.post("")
    async def create(http: HttpRequest) -> Response:
        content = await read_content(http)
        body = parse_body(ResponseBody, content)
        conversation = body.conversation(await history(body.previous_response_id))
        native = body.as_native(conversation)
        echoed = body.echoed(native) | {"model": desk.settings.model, "created_at": int(time.time())}
        submission = submission_of(http, content, native.to_request(desk.settings.model, random_seed()))
        note = compact_json({"echoed": echoed, "conversation": conversation})
        follower = await desk.submit(replace(submission, dialect_state=note))
        request_id = follower.request_id
        if submission.resumes or submission.idempotency_key:
            try:
                echoed = (await load(request_id, even_unstored=True))[1]["echoed"]
            except BaseException:
                desk.feed.unfollow(follower)
                raise
        if body.stream:
            return EventStream(desk, follower, Replay(request_id, echoed), submission.after)
        if native.background:
            return Acceptance(desk, follower, lambda: show(request_id))
        return WholeReply(desk, follower, lambda events: _replayed(request_id, echoed, events))

    @router.get("/{response_id}")
    async def retrieve(response_id: str, http: HttpRequest) -> Response:
        request_id = response_id.removeprefix(PREFIX)
        await desk.renew(request_id)
        if http.query_params.get("stream", "").lower() not in ("true", "1"):
            return await show(response_id)
        after = http.query_params.get("starting_after", "-1")
        if not (after.removeprefix("-").isdecimal() and len(after) <= 12):
            raise InvalidRequest("`starting_after` must be a sequence number.", "starting_after")
        replay = Replay(request_id, (await load(response_id))[1]["echoed"], int(after))
        return EventStream(desk, await desk.attach(request_id), replay, after=0, await_acceptance=False)

    @router.post("/{response_id}/cancel")
    async def cancel(response_id: str) -> Response:
        await load(response_id)
        await desk.cancel(response_id.removeprefix(PREFIX))
        return await show(response_id)

    @router.delete("/{response_id}")
    async def delete(response_id: str) -> Response:
        await load(response_id, even_unstored=True)
        await desk.erase(response_id.removeprefix(PREFIX))
        return json_response({"id": response_id, "object": "response", "deleted": True})

    return router
