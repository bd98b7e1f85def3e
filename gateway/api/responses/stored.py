"""What is stored with a response's request, and how the response is read back."""

import json
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from gateway.api.responses.items import Item, Message, with_items
from gateway.api.responses.renderer import RESPONSE_ID_PREFIX, ResponseRenderer
from gateway.http.renderers import parse_json
from gateway.http.snapshots import read_snapshot
from gateway.http.spool import Column, Spool
from gateway.request_service import RequestService
from gateway.turns import take_turn_for
from tokenline.errors import InvalidRequest, NotFound, RequestTooLarge
from tokenline.protocol.events import Event, compact_json
from tokenline.schemas.reading import MAX_BODY_BYTES
from tokenline.store.operations import ENDED_STATES, Page

# What comes before each of the two values in the stored JSON.
_BEFORE_ECHOED = '{"echoed":'
_BEFORE_CONVERSATION = ',"conversation":'


@dataclass(frozen=True)
class StoredResponse:
    request_id: str
    echoed_fields: dict[str, Any]
    # Without its dialect state.
    first_page: Page
    state_bytes: int


def request_id_of(response_id: str) -> str:
    return response_id.removeprefix(RESPONSE_ID_PREFIX)


def encode_dialect_state(echoed_fields: dict[str, Any], conversation: list[Message]) -> str:
    return compact_json({"echoed": echoed_fields, "conversation": conversation})


async def load_response(
    service: RequestService,
    response_id: str,
    even_if_unstored: bool = False,
    conversation_into: Column | None = None,
) -> StoredResponse:
    """Without its output. Redis also holds one with `store: false`, so that its stream can be resumed.

    The conversation that led to it can be large, so it is not parsed, and its JSON is kept only if asked for.
    """
    request_id = request_id_of(response_id)
    page = await service.read_page(request_id, first=1, count=1, with_dialect_state=True)
    not_found = f"There is no stored response {response_id[:128]}."
    if not page.dialect_state.startswith(_BEFORE_ECHOED.encode()):
        raise NotFound(not_found)
    await take_turn_for(len(page.dialect_state))
    # The JSON is ASCII, so a character's index is also a byte's.
    echoed_fields, echoed_end = json.JSONDecoder().raw_decode(
        page.dialect_state.decode(), len(_BEFORE_ECHOED)
    )
    if not (even_if_unstored or echoed_fields["store"] or echoed_fields["background"]):
        raise NotFound(not_found)
    if conversation_into is not None:
        conversation_into.append(page.dialect_state[echoed_end + len(_BEFORE_CONVERSATION) : -1])
    return StoredResponse(
        request_id, echoed_fields, page._replace(dialect_state=b""), len(page.dialect_state)
    )


async def render_response(service: RequestService, response_id: str, spool: Spool) -> object:
    """The response as it stands."""
    stored = await load_response(service, response_id)
    renderer = ResponseRenderer(stored.request_id, stored.echoed_fields, spool=spool)
    await read_snapshot(service, stored.request_id, stored.first_page, renderer.apply)
    if stored.first_page.state in ("queued", "paused"):
        renderer.status = "queued"
    return renderer.body()


async def load_history(
    service: RequestService, response_id: str, new_input: object
) -> tuple[list[Message], str]:
    """The conversation to this response's end, which with the new input must fit in a body; and its model."""
    with closing(Spool()) as spool:
        conversation = Column(spool)
        input_size = len(compact_json(new_input))
        previous = await load_response(service, response_id, conversation_into=conversation)
        if previous.first_page.state not in ENDED_STATES:
            raise InvalidRequest("The previous response has not ended yet.", "previous_response_id")
        output = await read_output(
            service, previous, max_bytes=MAX_BODY_BYTES - len(conversation) - input_size
        )
        if output is None:
            raise RequestTooLarge(
                f"With `previous_response_id`, the conversation is over the limit of {MAX_BODY_BYTES} "
                "bytes of JSON. Start a new one, with a shorter history as its `input`.",
                "previous_response_id",
            )
        await take_turn_for(len(conversation))
        return with_items(parse_json(b"".join(conversation.chunks())), output), previous.echoed_fields[
            "model"
        ]


class _OutputTooLong(Exception):
    pass


async def read_output(service: RequestService, stored: StoredResponse, max_bytes: int) -> list[Item] | None:
    """The response's output items as they stand. None if their JSON is longer than `max_bytes`."""
    with closing(Spool()) as spool:
        renderer = ResponseRenderer(stored.request_id, {"tools": stored.echoed_fields["tools"]}, spool=spool)

        def apply_within_limit(event: Event) -> None:
            renderer.apply(event)
            if renderer.output.num_bytes > max_bytes:
                raise _OutputTooLong

        try:
            await read_snapshot(service, stored.request_id, stored.first_page, apply_within_limit)
        except _OutputTooLong:
            return None
        await take_turn_for(renderer.output.num_bytes)
        items: list[Item] = parse_json(b"".join(renderer.output.json_chunks()))
        return items
