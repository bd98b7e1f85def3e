"""Builds a response, and the events that lead to it, from a log. Every replay gives the same."""

import json
from typing import Any

from gateway.api.responses.bodies import Item
from gateway.http import error_body
from tokenline.errors import TokenlineError
from tokenline.protocol.events import Event, compact_json

PREFIX = "resp_"
# For each kind of text item: its id's prefix, and the type of its one part.
_TEXT_KINDS = {"message": ("msg", "output_text"), "reasoning": ("rs", "reasoning_text")}


class Replay:
    def __init__(self, request_id: str, echoed: Item, starting_after: int = -1) -> None:
        self.response: Item = echoed | {
            "id": PREFIX + request_id,
            "object": "response",
            "status": "queued",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }
        self._request_id = request_id
        self._starting_after = starting_after
        self._number = -1
        self._frames: list[str] = []
        self._open: Item | None = None
        self._cut_short = False
        self._reasoning_tokens = 0

    def frames(self, data: bytes) -> list[str]:
        self.take(json.loads(data))
        frames, self._frames = self._frames, []
        return frames

    def failure(self, error: TokenlineError) -> str:
        # The SDK raises only for a top-level `error` key.
        body = error_body(error)
        return compact_json(body["error"] | body | {"type": "error"}) + "\nevent: error"

    def take(self, event: Event) -> None:
        response = self.response
        if self._number < 0:
            self._emit("created", response=response)
        if event["type"] == "accepted":
            response["status"] = "in_progress"
            self._emit("in_progress", response=response)
        elif event["type"] == "token":
            self._token(event)
        elif event["type"] == "error":
            self._close("incomplete")
            response |= {
                "status": "failed",
                "error": {name: event["error"][name] for name in ("code", "message")},
            }
            self._emit("failed", response=response)
        elif event["type"] == "done":
            self._finish(event)

    def _emit(self, kind: str, **fields: Any) -> None:
        self._number += 1
        if self._number > self._starting_after:
            data = compact_json({"type": f"response.{kind}", "sequence_number": self._number} | fields)
            self._frames.append(f"{data}\nevent: response.{kind}")

    def _token(self, token: Event) -> None:
        self._cut_short = token.get("finish_reason") == "length"
        self._reasoning_tokens += "reasoning" in token
        for kind, text in [("reasoning", token.get("reasoning")), ("message", token["text"])]:
            if text:
                part = self._text_item(kind)["content"][0]
                part["text"] += text
                self._emit(f"{part['type']}.delta", **self._place(), content_index=0, delta=text, logprobs=[])
        for piece in token.get("tool_calls", ()):
            if "id" in piece:
                self._begin(
                    "fc",
                    {"type": "function_call", "call_id": piece["id"], "name": piece["name"], "arguments": ""},
                )
            if piece["arguments"] and self._open:
                self._open["arguments"] += piece["arguments"]
                self._emit("function_call_arguments.delta", **self._place(), delta=piece["arguments"])

    def _place(self) -> dict[str, Any]:
        output = self.response["output"]
        return {"item_id": output[-1]["id"], "output_index": len(output) - 1}

    def _begin(self, prefix: str, fields: Item) -> Item:
        self._close("completed")
        output = self.response["output"]
        item = self._open = fields | {
            "id": f"{prefix}_{self._request_id}_{len(output)}",
            "status": "in_progress",
        }
        self._emit("output_item.added", output_index=len(output), item=item)
        output.append(item)
        return item

    def _text_item(self, kind: str) -> Item:
        if self._open and self._open["type"] == kind:
            return self._open
        prefix, part_type = _TEXT_KINDS[kind]
        extra: Item = {"role": "assistant"} if kind == "message" else {"summary": []}
        item = self._begin(prefix, {"type": kind, "content": []} | extra)
        part: Item = {"type": part_type, "text": ""}
        item["content"].append(part | {"annotations": []} if kind == "message" else part)
        self._emit("content_part.added", **self._place(), content_index=0, part=item["content"][0])
        return item

    def _close(self, status: str) -> None:
        if (item := self._open) is None:
            return
        self._open, item["status"], place = None, status, self._place()
        if item["type"] == "function_call":
            self._emit(
                "function_call_arguments.done", **place, name=item["name"], arguments=item["arguments"]
            )
        else:
            (part,) = item["content"]
            self._emit(f"{part['type']}.done", **place, content_index=0, text=part["text"], logprobs=[])
            self._emit("content_part.done", **place, content_index=0, part=part)
        self._emit("output_item.done", output_index=place["output_index"], item=item)

    def _finish(self, done: Event) -> None:
        response, usage = self.response, done["usage"]
        status = "incomplete" if self._cut_short else done["state"]
        if not response["output"] and status == "completed":
            self._text_item("message")
        ending = "completed" if status == "completed" else "incomplete"
        self._close(ending)
        response["status"] = status
        response["incomplete_details"] = {"reason": "max_output_tokens"} if self._cut_short else None
        response["usage"] = {
            "input_tokens": usage["prompt_tokens"],
            "output_tokens": usage["completion_tokens"],
            "total_tokens": usage["total_tokens"],
            # Cache hits depend on timing, so the log does not have them.
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
        }
        # The SDK knows no event for a cancel, so that is `incomplete` with its own status inside.
        self._emit(ending, response=response)
