"""Builds a response, and the stream events that lead to it, from a log. One log always gives the same."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gateway.api.responses.custom_input import CustomInputDecoder
from gateway.api.responses.items import Item
from gateway.api.responses.tools import CalledTool, called_tools
from gateway.http.errors import openai_error_body
from gateway.http.long_json import GROWING_TEXT, JsonTemplate, LongValue, SpooledItems, json_bytes
from gateway.http.renderers import BodyRenderer, StreamRenderer, json_frame, parse_json
from gateway.http.spool import Column, Spool
from gateway.streaming.sse import SseFrame
from tokenline.errors import InvalidRequest, Overloaded, TokenlineError
from tokenline.protocol.events import Event, cached_tokens, compact_json, error_of

RESPONSE_ID_PREFIX = "resp_"
_ITEM_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "custom_tool_call": "ctc"}
_PART_TYPES = {"message": "output_text", "reasoning": "reasoning_text"}
# By the type of a call, the field that grows. Its events are named after both.
_CALL_FIELDS = {"function_call": "arguments", "custom_tool_call": "input"}


class _Response(LongValue):
    """The fields echoed from the request, which are serialized only once, and then the others."""

    def __init__(self, echoed_json: Column, own_fields: dict[str, Any]) -> None:
        self._echoed_json = echoed_json
        self._own_fields = own_fields

    def json_chunks(self) -> Iterator[bytes]:
        yield from self._echoed_json.chunks(stop=len(self._echoed_json) - len(b"}"))
        text, long_values = JsonTemplate.of(self._own_fields)
        yield from JsonTemplate("," + text.removeprefix("{"), long_values).chunks()


@dataclass
class _OpenItem:
    """The last output item, while it is in progress. Its text, or its arguments, are in the output."""

    type: str
    id: str
    # A call's `call_id`, `name` and maybe `namespace`.
    call: dict[str, str]
    input_decoder: CustomInputDecoder | None = None

    def fields(self, text: object, status: str) -> Item:
        """With a `text` of None, as it is before its content part is added."""
        fields: Item = {}
        if self.call:
            fields = {**self.call, _CALL_FIELDS[self.type]: "" if text is None else text}
        else:
            fields["content"] = [] if text is None else [self.part(text)]
        if self.type == "message":
            fields["role"] = "assistant"
        elif self.type == "reasoning":
            fields["summary"] = []
        return {"type": self.type, **fields, "id": self.id, "status": status}

    def part(self, text: object) -> dict[str, Any]:
        """The one content part of a message or reasoning."""
        part = {"type": _PART_TYPES[self.type], "text": text}
        if self.type == "message":
            part["annotations"] = []
        return part


def _response_error(error: TokenlineError) -> dict[str, str | None]:
    """The API has a closed set of codes, so Tokenline's own is the `type`."""
    if isinstance(error, InvalidRequest):
        code = "invalid_prompt"
    else:
        code = "rate_limit_exceeded" if isinstance(error, Overloaded) else "server_error"
    return {"code": code, "message": error.message, "param": error.param, "type": error.code}


class ResponseRenderer(BodyRenderer, StreamRenderer):
    """Renders either a response or a stream, which has only the sequence numbers above `starting_after`."""

    def __init__(
        self,
        request_id: str,
        echoed_fields: dict[str, Any],
        starting_after: int = -1,
        spool: Spool | None = None,
    ) -> None:
        super().__init__(spool)
        self.status = "queued"
        self.output = SpooledItems(self.spool)
        self._request_id = request_id
        self._echoed_fields = echoed_fields
        self._echoed_json = Column(self.spool)
        self._called_tools = called_tools(echoed_fields["tools"])
        self._error: dict[str, str | None] | None = None
        self._incomplete_details: dict[str, str] | None = None
        self._usage: dict[str, Any] | None = None
        self._starting_after = starting_after
        self._sequence_number = -1
        # That of the last event that the client has.
        self._last_sent = starting_after
        # None unless the event that is being applied is to be streamed.
        self._frames: list[SseFrame] | None = None
        self._open_item: _OpenItem | None = None
        self._num_items = 0
        self._hit_max_tokens = False
        self._num_reasoning_tokens = 0
        self._num_held_tokens = 0

    def apply(self, event: Event) -> None:
        if self._sequence_number < 0:
            self._emit_response("created")
        if event["type"] == "token":
            self._on_token(event)
        elif event["type"] == "accepted":
            self.status = "in_progress"
            self._emit_response("in_progress")
        elif event["type"] == "error":
            self._on_error(error_of(event))
        elif event["type"] == "done":
            self._on_done(event)

    def body(self) -> LongValue:
        """The response as it stands."""
        if not self._echoed_json:
            self._echoed_json.append(json_bytes(self._echoed_fields))
            self._echoed_fields = {}
        own_fields: dict[str, Any] = {
            "id": RESPONSE_ID_PREFIX + self._request_id,
            "object": "response",
            "status": self.status,
            "output": self.output or [],
            "error": self._error,
            "incomplete_details": self._incomplete_details,
            "usage": self._usage,
        }
        return _Response(self._echoed_json, own_fields)

    def event_frames(self, data: bytes) -> list[SseFrame]:
        frames: list[SseFrame] = []
        self._frames = frames
        self.apply(parse_json(data))
        self._frames = None
        self._last_sent = max(self._last_sent, self._sequence_number)
        return frames

    def skip(self, data: bytes) -> None:
        self.apply(parse_json(data))
        self._last_sent = self._sequence_number

    def error_frame(self, error: TokenlineError) -> SseFrame:
        # The API has the error's fields at the top level, and the SDK raises only for an `error` key.
        body = openai_error_body(error)
        # It is not in the log, so it takes no number of its own: `starting_after` this one misses nothing.
        event = body["error"] | body | {"type": "error", "sequence_number": self._last_sent}
        return SseFrame(compact_json(event), event="error")

    def _on_token(self, token: Event) -> None:
        self._hit_max_tokens = token.get("finish_reason") == "length"
        self._count_reasoning(token)
        call_deltas = token.get("tool_calls", ())
        # The end of an earlier call comes before any text that this token has.
        if call_deltas and "id" not in call_deltas[0]:
            self._append_tool_call(call_deltas[0])
            call_deltas = call_deltas[1:]
        if token.get("reasoning"):
            self._append_text("reasoning", token["reasoning"])
        if token["text"]:
            self._append_text("message", token["text"])
        for delta in call_deltas:
            self._append_tool_call(delta)

    def _count_reasoning(self, token: Event) -> None:
        """A token with no text yet, such as part of a character, counts with the one that brings it."""
        self._num_held_tokens += 1
        if token.get("reasoning"):
            self._num_reasoning_tokens += self._num_held_tokens
        if token.get("reasoning") or token["text"] or "tool_calls" in token:
            self._num_held_tokens = 0

    def _on_error(self, error: TokenlineError) -> None:
        self._close_item("incomplete")
        self.status = "failed"
        self._error = _response_error(error)
        self._emit_response("failed")

    def _on_done(self, done: Event) -> None:
        status = "incomplete" if self._hit_max_tokens else done["state"]
        if not self.output and status == "completed":
            self._start_item("message")
        # The SDK knows no event for a cancel, so that is `incomplete` with its own status inside.
        outcome = "completed" if status == "completed" else "incomplete"
        self._close_item(outcome)
        self.status = status
        self._incomplete_details = {"reason": "max_output_tokens"} if self._hit_max_tokens else None
        usage = done["usage"]
        self._usage = {
            "input_tokens": usage["prompt_tokens"],
            "output_tokens": usage["completion_tokens"],
            "total_tokens": usage["total_tokens"],
            "input_tokens_details": {"cached_tokens": cached_tokens(done), "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": self._num_reasoning_tokens},
        }
        self._emit_response(outcome)

    def _append_text(self, item_type: str, text: str) -> None:
        item = self._open_item
        if item is None or item.type != item_type:
            item = self._start_item(item_type)
        self.output.append_text(text)
        self._emit_delta(_PART_TYPES[item_type], item, {"content_index": 0, "delta": text, "logprobs": []})

    def _append_tool_call(self, delta: dict[str, Any]) -> None:
        if "id" in delta:
            self._start_call(delta["id"], self._called_tools.get(delta["name"]) or CalledTool(delta["name"]))
        item = self._open_item
        if item and item.call:
            arguments = delta["arguments"]
            self._append_to_call(
                item, item.input_decoder.decode(arguments) if item.input_decoder else arguments
            )

    def _append_to_call(self, item: _OpenItem, text: str) -> None:
        if text:
            self.output.append_text(text)
            self._emit_delta(f"{item.type}_{_CALL_FIELDS[item.type]}", item, {"delta": text})

    def _start_call(self, call_id: str, tool: CalledTool) -> None:
        call = {"call_id": call_id, "name": tool.name}
        if tool.namespace:
            call["namespace"] = tool.namespace
        if tool.is_custom:
            self._start_item("custom_tool_call", **call).input_decoder = CustomInputDecoder()
        else:
            self._start_item("function_call", **call)

    def _start_item(self, item_type: str, **call: str) -> _OpenItem:
        self._close_item("completed")
        index = self._num_items
        item = _OpenItem(item_type, f"{_ITEM_ID_PREFIXES[item_type]}_{self._request_id}_{index}", call)
        self._open_item = item
        self._num_items += 1
        self.output.start_item(item.fields(GROWING_TEXT, "in_progress"))
        self._emit("output_item.added", output_index=index, item=item.fields(None, "in_progress"))
        if not call:
            self._emit_of_item("content_part.added", item, content_index=0, part=item.part(""))
        return item

    def _close_item(self, status: str) -> None:
        item = self._open_item
        if item is None:
            return
        if item.input_decoder:
            self._append_to_call(item, item.input_decoder.decode("", is_last=True))
        self._open_item = None
        self.output.update_item(item.fields(GROWING_TEXT, status))
        text = self.output.last_text
        if item.type == "function_call":
            self._emit_of_item("function_call_arguments.done", item, name=item.call["name"], arguments=text)
        elif item.type == "custom_tool_call":
            self._emit_of_item("custom_tool_call_input.done", item, input=text)
        else:
            self._emit_of_item(
                f"{_PART_TYPES[item.type]}.done", item, content_index=0, text=text, logprobs=[]
            )
            self._emit_of_item("content_part.done", item, content_index=0, part=item.part(text))
        self._emit("output_item.done", output_index=self._num_items - 1, item=item.fields(text, status))

    def _emit_response(self, event_name: str) -> None:
        self._emit(event_name, response=self.body())

    def _emit_of_item(self, event_name: str, item: _OpenItem, /, **fields: Any) -> None:
        self._emit(event_name, item_id=item.id, output_index=self._num_items - 1, **fields)

    def _emit(self, event_name: str, **fields: Any) -> None:
        self._sequence_number += 1
        if self._frames is not None and self._sequence_number > self._starting_after:
            event_type = f"response.{event_name}"
            data = {"type": event_type, "sequence_number": self._sequence_number} | fields
            self._frames.append(json_frame(data, event_type))

    def _emit_delta(self, subject: str, item: _OpenItem, fields: dict[str, Any]) -> None:
        """As `_emit_of_item`, but quicker, since nearly every token passes here."""
        self._sequence_number += 1
        if self._frames is not None and self._sequence_number > self._starting_after:
            event_type = f"response.{subject}.delta"
            data = {
                "type": event_type,
                "sequence_number": self._sequence_number,
                "item_id": item.id,
                "output_index": self._num_items - 1,
                **fields,
            }
            self._frames.append(SseFrame(compact_json(data), event_type))
