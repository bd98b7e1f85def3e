"""Replaces each `item_reference` in a request's input with the stored output item that it names."""

import re

from gateway.api.responses.items import Item
from gateway.api.responses.stored import load_response, read_output
from gateway.http.long_json import json_bytes
from gateway.http.pacing import Pacer
from gateway.request_service import RequestService
from tokenline.errors import InvalidRequest, NotFound, RequestTooLarge
from tokenline.schemas.limits import MAX_BODY_BYTES

# Each is read from Redis, together with the conversation that led to it.
MAX_REFERENCED_RESPONSES = 1024
MAX_REFERENCED_STATE_BYTES = 32 * MAX_BODY_BYTES

_ITEM_ID = re.compile(r"[a-z]{2,3}_(?P<request_id>[0-9a-z]{1,64})_[0-9]{1,9}")


async def resolve_references(service: RequestService, items: list[Item]) -> list[Item]:
    stored_items = _StoredItems(service)
    pacer = Pacer()
    resolved = list(items)
    total_size = 0
    for index, item in enumerate(items):
        if not _is_reference(item):
            continue
        resolved[index] = await stored_items.find(item.get("id"), f"input[{index}].id")
        # For each reference, since many may name one large item.
        size = len(json_bytes(resolved[index]))
        total_size += size
        if total_size > MAX_BODY_BYTES:
            raise _too_large(f"{MAX_BODY_BYTES} bytes of JSON")
        if pacer.spend(size):
            await pacer.wait_for_turn()
    return resolved


def _is_reference(item: Item) -> bool:
    """The API lets a reference leave out its type."""
    return item.get("type") == "item_reference" or (
        not item.get("type") and "id" in item and "role" not in item
    )


def _too_large(limit: str) -> RequestTooLarge:
    return RequestTooLarge(
        f"The responses that `input` refers to are over the limit of {limit}. Send the items themselves.",
        "input",
    )


class _StoredItems:
    """Reads each response once."""

    def __init__(self, service: RequestService) -> None:
        self._service = service
        self._request_ids: set[str] = set()
        self._by_id: dict[str, Item] = {}
        self._state_bytes = 0
        self._output_bytes = 0

    async def find(self, item_id: object, param: str) -> Item:
        if not isinstance(item_id, str):
            raise InvalidRequest(f"`{param}` must be the id of an output item.", param)
        not_found = NotFound(
            f"`{param}`: There is no stored item {item_id[:128]}. Its response may have expired "
            "(--retention), been deleted, or had `store: false`. Send the item itself.",
            param,
        )
        match = _ITEM_ID.fullmatch(item_id)
        if match and match["request_id"] not in self._request_ids:
            try:
                await self._load(match["request_id"])
            except NotFound:
                raise not_found from None
        if item_id not in self._by_id:
            raise not_found
        if self._by_id[item_id]["status"] == "in_progress":
            raise InvalidRequest(f"`{param}`: The item has not ended yet.", param)
        return self._by_id[item_id]

    async def _load(self, request_id: str) -> None:
        self._request_ids.add(request_id)
        if len(self._request_ids) > MAX_REFERENCED_RESPONSES:
            raise _too_large(f"{MAX_REFERENCED_RESPONSES} responses")
        stored = await load_response(self._service, request_id)
        self._state_bytes += stored.state_bytes
        if self._state_bytes > MAX_REFERENCED_STATE_BYTES:
            raise _too_large(f"{MAX_REFERENCED_STATE_BYTES} bytes, with their own inputs")
        output = await read_output(self._service, stored, max_bytes=MAX_BODY_BYTES - self._output_bytes)
        if output is None:
            raise _too_large(f"{MAX_BODY_BYTES} bytes of JSON")
        self._output_bytes += len(json_bytes(output))
        self._by_id.update((item["id"], item) for item in output)
