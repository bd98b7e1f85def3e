"""Splits a chat reply into reasoning, content and tool calls, wherever its text is cut."""

import hashlib
import json
import re
from collections.abc import Callable
from typing import Any

from detokenizer.call_scanner import CallScanner
from detokenizer.text import possible_start
from tokenline.protocol.events import Event
from tokenline.protocol.request import OutputParserConfig

_THINK, _END_THINK, _END_CALL = "<think>", "</think>", "</tool_call>"
_OPENERS = {"hermes": "<tool_call>", "mistral": "[TOOL_CALLS]", "llama3": "<|python_tag|>"}
# Characters with which a reply may begin a call that has no marker.
_BARE_OPENERS = {"llama3": "{", "json": "{["}
# Often special tokens, which the text would otherwise leave out.
MARKERS = frozenset(
    m.encode() for m in (_THINK, _END_THINK, _END_CALL, "[ARGS]", "[CALL_ID]", *_OPENERS.values())
)
# Newer Mistral models write name[ARGS]{...}.
_NAME_FIRST = re.compile(r"([\w.-]{1,128})(?:\[CALL_ID\]\w{1,32})?\[ARGS\]")
_NAME_FIRST_SO_FAR = re.compile(r"[\w.-][\w.\[\]-]{0,200}")


class OutputParser:
    """Each state consumes from `_held`, and returns False when it needs more text."""

    def __init__(self, markup: OutputParserConfig, call_seed: str) -> None:
        self.calls = 0
        # The one call that was allowed is complete.
        self.finished = False
        self._markup = markup
        self._call_seed = call_seed
        self._opener = _OPENERS.get(markup.tool_format or "")
        self._state: Callable[[], bool] = self._reasoning if markup.starts_in_reasoning else self._start
        self._reasoned = False
        self._held = ""
        self._last = False
        # Text that looks like a call, and goes back to being content if it is not one.
        self._tentative: str | None = None
        self._scanner = CallScanner()
        self._name_first = False
        self._pieces: Event = {}

    def push(self, text: str, last: bool) -> Event:
        """The fields of a token event: `text`, and maybe `reasoning` and `tool_calls`."""
        self._held, self._last, self._pieces = self._held + text, last, {"text": ""}
        while self._held and not self.finished and self._state():
            pass
        if last and self._tentative:
            self._emit("text", self._tentative)
        return self._pieces

    def _emit(self, field: str, text: str) -> None:
        if text:
            self._pieces[field] = self._pieces.get(field, "") + text

    def _consume(self, count: int) -> str:
        taken, self._held = self._held[:count], self._held[count:]
        if self._tentative is not None:
            self._tentative += taken
        return taken

    def _may_become(self, marker: str) -> bool:
        return not self._last and len(self._held) < len(marker) and marker.startswith(self._held)

    def _emit_until(self, field: str, marker: str) -> bool:
        """True when the marker is next."""
        found = self._held.find(marker)
        certain = (
            found if found >= 0 else len(self._held) if self._last else possible_start(self._held, marker)
        )
        self._emit(field, self._consume(certain))
        return found >= 0

    def _start(self) -> bool:
        if self._held[0].isspace():
            space = self._consume(1)
            self._emit("text", "" if self._reasoned else space)
        elif not self._reasoned and self._held.startswith(_THINK):
            self._consume(len(_THINK))
            self._state = self._reasoning
        elif not self._reasoned and self._may_become(_THINK):
            return False
        elif self._held[0] in _BARE_OPENERS.get(self._markup.tool_format or "", ""):
            self._tentative, self._state = "", self._between_calls
        else:
            self._state = self._content
        return True

    def _reasoning(self) -> bool:
        if not self._emit_until("reasoning", _END_THINK):
            return False
        self._consume(len(_END_THINK))
        self._reasoned, self._state = True, self._start
        return True

    def _content(self) -> bool:
        if self._opener is None:
            self._emit("text", self._consume(len(self._held)))
        elif self._emit_until("text", self._opener):
            self._state = self._between_calls
            return True
        return False

    def _between_calls(self) -> bool:
        held, after_opener = self._held, self._tentative is not None and self._tentative == self._opener
        for marker in (self._opener or _END_CALL, _END_CALL):
            if held.startswith(marker):
                self._tentative = (
                    "" if marker == self._opener and self._tentative is None else self._tentative
                )
                self._consume(len(marker))
                return True
            if self._may_become(marker):
                return False
        if after_opener and self._markup.tool_format == "mistral":
            if match := _NAME_FIRST.match(held):
                self._consume(match.end())
                self._begin_call(f'"name":{json.dumps(match[1])},"arguments":')
                return True
            if not self._last and _NAME_FIRST_SO_FAR.fullmatch(held):
                return False
        if held[0] == "{":
            self._tentative = self._tentative or ""
            self._consume(1)
            self._begin_call("")
        elif held[0].isspace() or held[0] in "[],;":
            self._consume(1)
        else:
            self._give_up()
        return True

    def _begin_call(self, start: str) -> None:
        self._scanner, self._name_first, self._state = CallScanner(), bool(start), self._call
        for character in start:
            self._scanner.feed(character)

    def _call(self) -> bool:
        scanner = self._scanner
        scanner.feed(self._consume(1))
        if self._name_first and scanner.has_arguments and scanner.between_fields:
            scanner.feed("}")
        if self._tentative is not None and scanner.name:
            # With no marker before it, an object is a call only if it names a tool.
            if scanner.name not in self._markup.tool_names and not self._tentative.startswith(
                self._opener or "\0"
            ):
                self._give_up()
                return True
            self._tentative = None
            self.calls += 1
            # Nine letters and digits, as Mistral's template demands when the call is sent back.
            call_id = hashlib.sha256(f"{self._call_seed} {self.calls}".encode()).hexdigest()[:9]
            self._piece().update(id=call_id, name=scanner.name)
        if self._tentative is None:
            empty = "{}" if scanner.closed and not scanner.has_arguments else ""
            if arguments := scanner.take_arguments() + empty:
                self._piece()["arguments"] += arguments
        if scanner.broken or (scanner.closed and self._tentative is not None):
            self._give_up()
        elif scanner.closed:
            self._state, self.finished = self._between_calls, self._markup.single_call
        return True

    def _piece(self) -> dict[str, Any]:
        pieces: list[dict[str, Any]] = self._pieces.setdefault("tool_calls", [])
        if not pieces or pieces[-1]["index"] != self.calls - 1:
            pieces.append({"index": self.calls - 1, "arguments": ""})
        return pieces[-1]

    def _give_up(self) -> None:
        self._emit("text", self._tentative or "")
        self._tentative, self._state = None, self._content
