"""Follows a log as a message: where each content block starts and stops, why it ends, and its usage."""

import base64
import hashlib
from typing import Any

from gateway.api.anthropic.tool_input import ToolInputScanner
from gateway.http.renderers import Renderer
from tokenline.protocol.events import Event, cached_tokens


class MessageBuilder(Renderer):
    """A subclass writes the blocks out, as a body or as a stream. One log always gives the same."""

    def __init__(self, request_id: str, model: str, max_tokens: int) -> None:
        super().__init__()
        self._request_id = request_id
        self._model = model
        self._max_tokens = max_tokens
        self._accepted: Event = {}
        self._last_token: Event = {}
        self._num_thinking_tokens = 0
        # Of the last block. Its type is None once it has stopped.
        self._block_index = -1
        self._block_type: str | None = None
        self._thinking_digest = hashlib.sha256()
        self._input_scanner = ToolInputScanner()

    def _write_start(self, block: dict[str, Any]) -> None:
        raise NotImplementedError

    def _write_text(self, block_type: str, text: str) -> None:
        raise NotImplementedError

    def _write_input(self, json_text: str, ends_member: bool) -> None:
        """What comes after the last whole member is held back, since it may have to be dropped."""
        raise NotImplementedError

    def _write_stop(self, block_type: str) -> None:
        raise NotImplementedError

    def _follow(self, event: Event) -> None:
        if event["type"] == "token" and self._max_tokens:
            self._on_token(event)
        elif event["type"] == "accepted":
            self._accepted = event
        elif event["type"] == "done":
            self._stop_block()

    def _message(self, content: object, done: Event | None) -> dict[str, Any]:
        return {
            "id": f"msg_{self._request_id}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": content,
            **(self._stop_fields() if done else {"stop_reason": None, "stop_sequence": None}),
            "usage": self._usage(done),
        }

    def _stop_fields(self) -> dict[str, str | None]:
        finish_reason = self._last_token.get("finish_reason", "length")
        stopped_by = self._last_token.get("stop_reason")
        if finish_reason == "length":
            was_capped = self._accepted["max_tokens"] < self._max_tokens
            reason = "model_context_window_exceeded" if was_capped else "max_tokens"
        elif finish_reason == "tool_calls":
            reason = "tool_use"
        else:
            reason = "stop_sequence" if isinstance(stopped_by, str) else "end_turn"
        return {"stop_reason": reason, "stop_sequence": stopped_by if reason == "stop_sequence" else None}

    def _usage(self, done: Event | None) -> dict[str, Any]:
        """Anthropic's three counts of input add up to the prompt. Only `done` says how much was cached."""
        num_cached = cached_tokens(done) if done else 0
        return {
            "input_tokens": self._accepted["prompt_tokens"] - num_cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": num_cached,
            "output_tokens": done["usage"]["completion_tokens"] if done and self._max_tokens else 0,
            "output_tokens_details": {"thinking_tokens": self._num_thinking_tokens},
        }

    def _signature(self) -> str:
        """Clients drop a thinking block that has none."""
        return base64.b64encode(self._thinking_digest.digest()).decode()

    def _on_token(self, token: Event) -> None:
        self._last_token = token
        call_deltas = token.get("tool_calls", ())
        # The end of an earlier call comes before any text that this token has.
        if call_deltas and "id" not in call_deltas[0]:
            self._add_call_delta(call_deltas[0])
            call_deltas = call_deltas[1:]
        self._num_thinking_tokens += "reasoning" in token
        if token.get("reasoning"):
            self._add_text("thinking", token["reasoning"])
            self._thinking_digest.update(token["reasoning"].encode(errors="replace"))
        if token["text"]:
            self._add_text("text", token["text"])
        for delta in call_deltas:
            self._add_call_delta(delta)

    def _add_text(self, block_type: str, text: str) -> None:
        if self._block_type != block_type:
            self._start_block({"type": block_type})
        self._write_text(block_type, text)

    def _add_call_delta(self, delta: dict[str, Any]) -> None:
        if "id" in delta:
            self._start_block({"type": "tool_use", "id": delta["id"], "name": delta["name"]})
        if self._block_type == "tool_use":
            for json_text, ends_member in self._input_scanner.scan(delta["arguments"]):
                self._write_input(json_text, ends_member)

    def _start_block(self, block: dict[str, Any]) -> None:
        self._stop_block()
        self._block_index += 1
        self._block_type = block["type"]
        self._thinking_digest = hashlib.sha256()
        self._input_scanner = ToolInputScanner()
        self._write_start(block)

    def _stop_block(self) -> None:
        if self._block_type:
            self._write_stop(self._block_type)
        self._block_type = None
