"""Builds a response, and the stream events that lead to it, from a log. One log always gives the same."""

import json
from typing import Any

from gateway.api.responses.items import Item
from gateway.http.errors import openai_error_body
from gateway.streaming.sse import SseFrame
from tokenline.errors import TokenlineError
from tokenline.protocol.events import Event, compact_json

RESPONSE_ID_PREFIX = "resp_"
_PAST_EVERY_SEQUENCE_NUMBER = 2**63


def build_response(request_id: str, echoed_fields: dict[str, Any], events: list[Event]) -> dict[str, Any]:
    """The response as it stands after these events."""
    renderer = ResponseRenderer(request_id, echoed_fields, starting_after=_PAST_EVERY_SEQUENCE_NUMBER)
    for event in events:
        renderer.apply(event)
    return renderer.response


class ResponseRenderer:
    """Gives frames only for the sequence numbers above `starting_after`."""

    def __init__(self, request_id: str, echoed_fields: dict[str, Any], starting_after: int = -1) -> None:
        self.response: dict[str, Any] = echoed_fields | {
            "id": RESPONSE_ID_PREFIX + request_id,
            "object": "response",
            "status": "queued",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }
        self._request_id = request_id
        self._starting_after = starting_after
        self._sequence_number = -1
        self._pending_frames: list[SseFrame] = []
        # The last output item, while it is in progress.
        self._open_item: Item | None = None
        self._hit_max_tokens = False
        self._num_reasoning_tokens = 0

    def event_frames(self, data: bytes) -> list[SseFrame]:
        self.apply(json.loads(data))
        frames = self._pending_frames
        self._pending_frames = []
        return frames

    def error_frame(self, error: TokenlineError) -> SseFrame:
        # The API has the error's fields at the top level, and the SDK raises only for an `error` key.
        body = openai_error_body(error)
        return SseFrame(compact_json(body["error"] | body | {"type": "error"}), event="error")

    def apply(self, event: Event) -> None:
        if self._sequence_number < 0:
            self._emit("created", response=self.response)
        if event["type"] == "accepted":
            self.response["status"] = "in_progress"
            self._emit("in_progress", response=self.response)
        elif event["type"] == "token":
            self._on_token(event)
        elif event["type"] == "error":
            self._on_error(event["error"])
        elif event["type"] == "done":
            self._on_done(event)

    def _on_token(self, token: Event) -> None:
        self._hit_max_tokens = token.get("finish_reason") == "length"
        if "reasoning" in token:
            self._num_reasoning_tokens += 1
        if token.get("reasoning"):
            self._append_text("reasoning", token["reasoning"])
        if token["text"]:
            self._append_text("message", token["text"])
        for delta in token.get("tool_calls", ()):
            self._append_tool_call(delta)

    def _on_error(self, error: dict[str, Any]) -> None:
        self._close_item("incomplete")
        self.response["status"] = "failed"
        self.response["error"] = {"code": error["code"], "message": error["message"]}
        self._emit("failed", response=self.response)

    def _on_done(self, done: Event) -> None:
        response = self.response
        status = "incomplete" if self._hit_max_tokens else done["state"]
        if not response["output"] and status == "completed":
            self._start_text_item("message")
        # The SDK knows no event for a cancel, so that is `incomplete` with its own status inside.
        outcome = "completed" if status == "completed" else "incomplete"
        self._close_item(outcome)
        response["status"] = status
        response["incomplete_details"] = {"reason": "max_output_tokens"} if self._hit_max_tokens else None
        usage = done["usage"]
        response["usage"] = {
            "input_tokens": usage["prompt_tokens"],
            "output_tokens": usage["completion_tokens"],
            "total_tokens": usage["total_tokens"],
            # Cache hits depend on timing, so the log does not have them.
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": self._num_reasoning_tokens},
        }
        self._emit(outcome, response=response)

    def _append_text(self, item_type: str, text: str) -> None:
        item = self._open_item
        if item is None or item["type"] != item_type:
            item = self._start_text_item(item_type)
        (part,) = item["content"]
        part["text"] += text
        self._emit(f"{part['type']}.delta", **self._last_item_ids(), content_index=0, delta=text, logprobs=[])

    def _append_tool_call(self, delta: dict[str, Any]) -> None:
        if "id" in delta:
            fields = {"type": "function_call", "call_id": delta["id"], "name": delta["name"], "arguments": ""}
            self._start_item("fc", fields)
        if delta["arguments"] and self._open_item:
            self._open_item["arguments"] += delta["arguments"]
            self._emit("function_call_arguments.delta", **self._last_item_ids(), delta=delta["arguments"])

    def _start_item(self, id_prefix: str, fields: Item) -> Item:
        self._close_item("completed")
        output = self.response["output"]
        item = fields | {"id": f"{id_prefix}_{self._request_id}_{len(output)}", "status": "in_progress"}
        self._emit("output_item.added", output_index=len(output), item=item)
        output.append(item)
        self._open_item = item
        return item

    def _start_text_item(self, item_type: str) -> Item:
        """A message or reasoning, with its one content part."""
        part: dict[str, Any]
        if item_type == "message":
            item = self._start_item("msg", {"type": "message", "content": [], "role": "assistant"})
            part = {"type": "output_text", "text": "", "annotations": []}
        else:
            item = self._start_item("rs", {"type": "reasoning", "content": [], "summary": []})
            part = {"type": "reasoning_text", "text": ""}
        item["content"].append(part)
        self._emit("content_part.added", **self._last_item_ids(), content_index=0, part=part)
        return item

    def _close_item(self, status: str) -> None:
        item = self._open_item
        if item is None:
            return
        self._open_item = None
        item["status"] = status
        ids = self._last_item_ids()
        if item["type"] == "function_call":
            self._emit("function_call_arguments.done", **ids, name=item["name"], arguments=item["arguments"])
        else:
            (part,) = item["content"]
            self._emit(f"{part['type']}.done", **ids, content_index=0, text=part["text"], logprobs=[])
            self._emit("content_part.done", **ids, content_index=0, part=part)
        self._emit("output_item.done", output_index=ids["output_index"], item=item)

    def _last_item_ids(self) -> dict[str, Any]:
        output = self.response["output"]
        return {"item_id": output[-1]["id"], "output_index": len(output) - 1}

    def _emit(self, event_name: str, **fields: Any) -> None:
        self._sequence_number += 1
        if self._sequence_number > self._starting_after:
            event_type = f"response.{event_name}"
            data = compact_json({"type": event_type, "sequence_number": self._sequence_number} | fields)
            self._pending_frames.append(SseFrame(data, event=event_type))
