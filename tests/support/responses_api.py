"""Checks what the Responses API sends against the SDK's types, which the SDK itself does not."""

import json
from functools import cache

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter


@cache
def _event_type():
    return TypeAdapter(ResponseStreamEvent)


def checked_response(body):
    Response.model_validate(body, strict=True)
    return body


def checked_events(stream):
    """Each item's deltas must also add up to the item."""
    events = [json.loads(line[6:]) for line in stream.split("\n") if line.startswith("data: ")]
    texts = {}
    for event in events:
        _event_type().validate_python(event, strict=True)
        if event["type"].endswith(".delta"):
            texts[event["item_id"]] = texts.get(event["item_id"], "") + event["delta"]
        elif event["type"] == "response.output_item.done":
            item = event["item"]
            whole = (
                item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))
            )
            assert texts.get(item["id"], "") == whole
    return events
