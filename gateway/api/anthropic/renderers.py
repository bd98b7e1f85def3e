"""A log as one message, or as the stream of events that builds it."""

from array import array
from collections.abc import Iterator
from typing import Any

from gateway.api.anthropic.errors import anthropic_error_body
from gateway.api.anthropic.message_builder import MessageBuilder
from gateway.http.long_json import LongValue, StringSlices, json_bytes
from gateway.http.renderers import BodyRenderer, StreamRenderer, json_frame, parse_json
from gateway.http.spool import Column, Spool
from gateway.streaming.failures import failure_of
from gateway.streaming.sse import SseFrame
from tokenline.errors import TokenlineError
from tokenline.protocol.events import Event, compact_json

_EMPTY_FIELDS: dict[str, dict[str, Any]] = {
    "text": {"text": ""},
    "thinking": {"thinking": "", "signature": ""},
    "tool_use": {"input": {}},
}


class _SpooledContent(LongValue):
    """An array that is written as JSON text, the end of which can be taken back."""

    def __init__(self, spool: Spool) -> None:
        self.text = Column(spool)
        # Pairs of a start and a stop.
        self._dropped = array("q")

    def drop_from(self, start: int) -> None:
        if start < len(self.text):
            self._dropped.extend((start, len(self.text)))

    def json_chunks(self) -> Iterator[bytes]:
        yield b"["
        start = 0
        for index in range(0, len(self._dropped), 2):
            yield from self.text.chunks(start, self._dropped[index])
            start = self._dropped[index + 1]
        yield from self.text.chunks(start)
        yield b"]"


class MessageRenderer(MessageBuilder, BodyRenderer):
    def __init__(self, request_id: str, model: str, max_tokens: int) -> None:
        super().__init__(request_id, model, max_tokens)
        self._content = _SpooledContent(self.spool)
        self._held_input_start = 0
        self._last_event: Event = {}

    def apply(self, event: Event) -> None:
        self._follow(event)
        self._last_event = event

    def body(self) -> dict[str, Any]:
        return self._message(self._content, done=self._last_event)

    def _write_start(self, block: dict[str, Any]) -> None:
        growing_field = '"input":' if block["type"] == "tool_use" else f'"{block["type"]}":"'
        separator = "," if self._block_index else ""
        self._append(f"{separator}{compact_json(block).removesuffix('}')},{growing_field}")
        self._held_input_start = len(self._content.text)

    def _write_text(self, block_type: str, text: str) -> None:
        self._content.text.append(json_bytes(text)[1:-1])

    def _write_input(self, json_text: str, ends_member: bool) -> None:
        self._append(json_text)
        if ends_member:
            self._held_input_start = len(self._content.text)

    def _write_stop(self, block_type: str) -> None:
        if block_type == "tool_use":
            self._content.drop_from(self._held_input_start)
            self._append(self._input_scanner.closing + "}")
        elif block_type == "thinking":
            self._append(f'","signature":"{self._signature()}"}}')
        else:
            self._append('"}')

    def _append(self, json_text: str) -> None:
        self._content.text.append(json_text.encode(errors="replace"))


class MessageStreamRenderer(MessageBuilder, StreamRenderer):
    def __init__(self, request_id: str, model: str, max_tokens: int) -> None:
        super().__init__(request_id, model, max_tokens)
        # Every call's input, escaped for `partial_json`.
        self._inputs = Column(self.spool)
        self._held_input_start = 0
        # None unless the event that is being followed is to be streamed.
        self._frames: list[SseFrame] | None = None

    def event_frames(self, data: bytes) -> list[SseFrame]:
        event = parse_json(data)
        if error := failure_of(event):
            return [self.error_frame(error)]
        frames: list[SseFrame] = []
        self._frames = frames
        self._follow(event)
        if event["type"] == "accepted":
            self._emit("message_start", message=self._message([], done=None))
        elif event["type"] == "done":
            self._emit("message_delta", delta=self._stop_fields(), usage=self._usage(event))
            self._emit("message_stop")
        self._frames = None
        return frames

    def skip(self, data: bytes) -> None:
        self._follow(parse_json(data))

    def error_frame(self, error: TokenlineError) -> SseFrame:
        return SseFrame(compact_json(anthropic_error_body(error)), "error", event_first=True)

    def _write_start(self, block: dict[str, Any]) -> None:
        self._held_input_start = len(self._inputs)
        empty_block = block | _EMPTY_FIELDS[block["type"]]
        self._emit("content_block_start", index=self._block_index, content_block=empty_block)

    def _write_text(self, block_type: str, text: str) -> None:
        self._emit_delta({"type": f"{block_type}_delta", block_type: text})

    def _write_input(self, json_text: str, ends_member: bool) -> None:
        self._inputs.append(json_bytes(json_text)[1:-1])
        # An empty delta shows progress to a client that would give up on a long silence.
        partial_json: object = ""
        if ends_member:
            partial_json = StringSlices([(self._inputs, self._held_input_start, len(self._inputs))])
            self._held_input_start = len(self._inputs)
        self._emit_delta({"type": "input_json_delta", "partial_json": partial_json})

    def _write_stop(self, block_type: str) -> None:
        if block_type == "tool_use":
            self._emit_delta({"type": "input_json_delta", "partial_json": self._input_scanner.closing})
        elif block_type == "thinking":
            self._emit_delta({"type": "signature_delta", "signature": self._signature()})
        self._emit("content_block_stop", index=self._block_index)

    def _emit_delta(self, delta: dict[str, Any]) -> None:
        self._emit("content_block_delta", index=self._block_index, delta=delta)

    def _emit(self, event_type: str, **fields: Any) -> None:
        if self._frames is not None:
            frame = json_frame({"type": event_type} | fields, event_type)
            frame.event_first = True
            self._frames.append(frame)
