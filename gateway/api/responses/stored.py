"""What is stored with a response's request, and how the response is read back."""

import json
from dataclasses import dataclass
from typing import Any

from gateway.api.responses.items import Message
from gateway.api.responses.renderer import RESPONSE_ID_PREFIX, build_response
from gateway.request_service import RequestService
from tokenline.errors import NotFound
from tokenline.protocol.events import compact_json
from tokenline.store.operations import ENDED_STATES


@dataclass(frozen=True)
class StoredResponse:
    response: dict[str, Any]
    echoed_fields: dict[str, Any]
    # Without the response's own output.
    conversation: list[Message]
    ended: bool


def request_id_of(response_id: str) -> str:
    return response_id.removeprefix(RESPONSE_ID_PREFIX)


def encode_dialect_state(echoed_fields: dict[str, Any], conversation: list[Message]) -> str:
    return compact_json({"echoed": echoed_fields, "conversation": conversation})


async def load_response(
    service: RequestService, response_id: str, even_if_unstored: bool = False
) -> StoredResponse:
    """Redis also holds a response with `store: false`, so that its stream can be resumed."""
    request_id = request_id_of(response_id)
    snapshot = await service.read(request_id)
    not_found = f"There is no stored response {response_id[:128]}."
    if not snapshot.dialect_state:
        raise NotFound(not_found)
    dialect_state = json.loads(snapshot.dialect_state)
    echoed_fields = dialect_state["echoed"]
    if not (even_if_unstored or echoed_fields["store"] or echoed_fields["background"]):
        raise NotFound(not_found)
    response = build_response(request_id, echoed_fields, snapshot.events)
    if snapshot.state in ("queued", "paused"):
        response["status"] = "queued"
    return StoredResponse(
        response=response,
        echoed_fields=echoed_fields,
        conversation=dialect_state["conversation"],
        ended=snapshot.state in ENDED_STATES,
    )
