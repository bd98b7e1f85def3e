"""The reasoning parser and the tool parser: splits a chat reply's text, wherever that is cut."""

import hashlib
import json
import re
from collections.abc import Callable
from io import StringIO
from typing import Any

from detokenizer.incremental_detokenizer import partial_match_start
from detokenizer.text_rules_1.tool_call_scanner import ToolCallScanner
from tokenline.protocol.events import Event
from tokenline.protocol.request import OutputParserConfig

_THINK_START = "<think>"
_THINK_END = "</think>"
_CALL_STARTS = {"hermes": "<tool_call>", "mistral": "[TOOL_CALLS]", "llama3": "<|python_tag|>"}
_CALL_END = "</tool_call>"
# Characters with which a reply may begin a call that has no marker.
_BARE_CALL_STARTS = {"llama3": "{", "json": "{["}
# Often special tokens, which the text would otherwise leave out.
MARKERS = frozenset(
    marker.encode()
    for marker in (_THINK_START, _THINK_END, _CALL_END, "[ARGS]", "[CALL_ID]", *_CALL_STARTS.values())
)
# Newer Mistral models write name[ARGS]{...}.
_NAME_FIRST = re.compile(r"([\w.-]{1,128})(?:\[CALL_ID\]\w{1,32})?\[ARGS\]")
_PARTIAL_NAME_FIRST = re.compile(r"[\w.-][\w.\[\]-]{0,200}")


class OutputParser:
    """A state machine. Each `_parse_` method consumes from the buffer, and returns False to wait for more."""

    def __init__(self, config: OutputParserConfig, call_id_seed: str) -> None:
        self.num_tool_calls = 0
        # The one call that was allowed is complete.
        self.finished = False
        self._config = config
        self._call_id_seed = call_id_seed
        self._call_start = _CALL_STARTS.get(config.tool_format or "")
        self._bare_call_starts = _BARE_CALL_STARTS.get(config.tool_format or "", "")
        self._state: Callable[[], bool] = (
            self._parse_reasoning if config.starts_in_reasoning else self._parse_start
        )
        self._reasoning_ended = False
        self._buffer = ""
        self._is_last = False
        # Text that looks like a call, and goes back to being content if it is not one.
        self._tentative_call: StringIO | None = None
        self._scanner = ToolCallScanner()
        self._is_name_first = False
        self._delta: Event = {}

    def update(self, text: str, is_last: bool) -> Event:
        """The fields of a token event: `text`, and maybe `reasoning` and `tool_calls`."""
        self._buffer += text
        self._is_last = is_last
        self._delta = {"text": ""}
        while self._buffer and not self.finished:
            if not self._state():
                break
        if is_last:
            self._emit("text", self._tentative_text())
        return self._delta

    # Reasoning and content

    def _parse_start(self) -> bool:
        """At the start of the reply, and again after its reasoning."""
        if self._buffer[0].isspace():
            space = self._consume(1)
            if not self._reasoning_ended:
                self._emit("text", space)
        elif not self._reasoning_ended and self._buffer.startswith(_THINK_START):
            self._consume(len(_THINK_START))
            self._state = self._parse_reasoning
        elif not self._reasoning_ended and self._may_become(_THINK_START):
            return False
        elif self._buffer[0] in self._bare_call_starts:
            self._begin_tentative_call()
            self._state = self._parse_between_calls
        else:
            self._state = self._parse_content
        return True

    def _parse_reasoning(self) -> bool:
        if not self._emit_until("reasoning", _THINK_END):
            return False
        self._consume(len(_THINK_END))
        self._reasoning_ended = True
        self._state = self._parse_start
        return True

    def _parse_content(self) -> bool:
        if self._call_start is None:
            self._emit("text", self._consume(len(self._buffer)))
        elif self._emit_until("text", self._call_start):
            self._state = self._parse_between_calls
            return True
        return False

    # Tool calls

    def _parse_between_calls(self) -> bool:
        markers = (self._call_start, _CALL_END) if self._call_start else (_CALL_END,)
        for marker in markers:
            if self._buffer.startswith(marker):
                if marker == self._call_start:
                    self._begin_tentative_call()
                self._consume(len(marker))
                return True
            if self._may_become(marker):
                return False
        if self._config.tool_format == "mistral" and self._is_just_after_marker():
            if match := _NAME_FIRST.match(self._buffer):
                self._consume(match.end())
                self._begin_call_object(name=match[1])
                return True
            if not self._is_last and _PARTIAL_NAME_FIRST.fullmatch(self._buffer):
                return False
        character = self._buffer[0]
        if character == "{":
            self._begin_tentative_call()
            self._consume(1)
            self._begin_call_object()
        elif character.isspace() or character in "[],;":
            self._consume(1)
        else:
            self._fall_back_to_content()
        return True

    def _parse_call_object(self) -> bool:
        scanner = self._scanner
        scanner.scan(self._consume(1))
        if self._is_name_first and scanner.has_arguments and scanner.at_top_level:
            scanner.scan("}")
        if self._tentative_call is not None and scanner.name:
            # With no marker before it, an object is a call only if it names a tool.
            has_marker = self._call_start is not None and self._tentative_text().startswith(self._call_start)
            if not has_marker and scanner.name not in self._config.tool_names:
                self._fall_back_to_content()
                return True
            self._confirm_call(scanner.name)
        is_confirmed = self._tentative_call is None
        if is_confirmed:
            self._emit_arguments()
        if scanner.malformed or (scanner.closed and not is_confirmed):
            self._fall_back_to_content()
        elif scanner.closed:
            self._state = self._parse_between_calls
            self.finished = self._config.single_call
        return True

    def _begin_tentative_call(self) -> None:
        if self._tentative_call is None:
            self._tentative_call = StringIO(newline="")

    def _tentative_text(self) -> str:
        return self._tentative_call.getvalue() if self._tentative_call else ""

    def _is_just_after_marker(self) -> bool:
        is_as_long = self._tentative_call and self._tentative_call.tell() == len(self._call_start or "")
        return bool(is_as_long) and self._tentative_text() == self._call_start

    def _begin_call_object(self, name: str | None = None) -> None:
        """A name that came first is given to the scanner as the start of the usual object."""
        self._scanner = ToolCallScanner()
        self._is_name_first = name is not None
        self._state = self._parse_call_object
        if name is not None:
            for character in f'"name":{json.dumps(name)},"arguments":':
                self._scanner.scan(character)

    def _confirm_call(self, name: str) -> None:
        self._tentative_call = None
        self.num_tool_calls += 1
        # Nine letters and digits, as Mistral's template demands when the call is sent back.
        call_id = hashlib.sha256(f"{self._call_id_seed} {self.num_tool_calls}".encode()).hexdigest()[:9]
        self._call_delta().update(id=call_id, name=name)

    def _emit_arguments(self) -> None:
        arguments = self._scanner.take_arguments()
        if self._scanner.closed and not self._scanner.has_arguments:
            arguments = "{}"
        if arguments:
            self._call_delta()["arguments"] += arguments

    def _call_delta(self) -> dict[str, Any]:
        """The current call's entry in this event's `tool_calls`."""
        index = self.num_tool_calls - 1
        call_deltas: list[dict[str, Any]] = self._delta.setdefault("tool_calls", [])
        if not call_deltas or call_deltas[-1]["index"] != index:
            call_deltas.append({"index": index, "arguments": ""})
        return call_deltas[-1]

    def _fall_back_to_content(self) -> None:
        self._emit("text", self._tentative_text())
        self._tentative_call = None
        self._state = self._parse_content

    # The buffer

    def _consume(self, length: int) -> str:
        text = self._buffer[:length]
        self._buffer = self._buffer[length:]
        if self._tentative_call is not None:
            self._tentative_call.write(text)
        return text

    def _may_become(self, marker: str) -> bool:
        return not self._is_last and len(self._buffer) < len(marker) and marker.startswith(self._buffer)

    def _emit(self, field: str, text: str) -> None:
        if text:
            self._delta[field] = self._delta.get(field, "") + text

    def _emit_until(self, field: str, marker: str) -> bool:
        """Emits all that cannot be part of the marker. True when the marker is next."""
        marker_start = self._buffer.find(marker)
        if marker_start >= 0:
            num_certain = marker_start
        elif self._is_last:
            num_certain = len(self._buffer)
        else:
            num_certain = partial_match_start(self._buffer, marker)
        self._emit(field, self._consume(num_certain))
        return marker_start >= 0
