"""What one choice's token events add up to, in the dialects that have reasoning and tool calls."""

from collections.abc import Callable
from typing import Any

from gateway.http.long_json import GROWING_TEXT, SpooledItems, SpooledString
from gateway.http.spool import Spool
from tokenline.protocol.events import Event

ToolCall = dict[str, Any]


class SpooledChoice:
    def __init__(self, spool: Spool, format_tool_call: Callable[[ToolCall], ToolCall] = dict) -> None:
        self.text = SpooledString(spool)
        self.reasoning = SpooledString(spool)
        self.tool_calls = SpooledItems(spool)
        self.finish_reason: str | None = None
        # The stop string, or the id of the stop token.
        self.stop_reason: str | int | None = None
        self.score: float | None = None
        self._format_tool_call = format_tool_call
        self._last_call_index = -1

    def add_token(self, token: Event) -> None:
        self.text.append(token["text"])
        self.finish_reason = token.get("finish_reason")
        self.stop_reason = token.get("stop_reason")
        self.score = token.get("score")
        if "reasoning" in token:
            self.reasoning.append(token["reasoning"])
        for delta in token.get("tool_calls", ()):
            # A call ends before the next begins.
            if delta["index"] != self._last_call_index:
                self._last_call_index = delta["index"]
                self.tool_calls.start_item(self._format_tool_call(delta | {"arguments": GROWING_TEXT}))
            self.tool_calls.append_text(delta["arguments"])
