"""Reads one JSON tool call a character at a time, so that its arguments can stream."""

import json

_ARGUMENT_KEYS = ("arguments", "parameters")


class ToolCallScanner:
    """Starts just inside the call's opening brace."""

    def __init__(self) -> None:
        self.name: str | None = None
        self.closed = False
        self.malformed = False
        self.has_arguments = False
        self._arguments: list[str] = []
        self._depth = 1
        self._in_string = False
        self._escaped = False
        # The key whose value is being read, and the text since the last separator.
        self._key: str | None = None
        self._field_text: list[str] = []

    @property
    def at_top_level(self) -> bool:
        return self._depth == 1 and not self._in_string

    def take_arguments(self) -> str:
        """What has come since the last call, exactly as the model wrote it."""
        text = "".join(self._arguments)
        self._arguments = []
        return text

    def scan(self, character: str) -> None:
        if self.at_top_level and character in ":,}":
            self._end_field(character)
            return
        was_nested = self._depth > 1
        self._track_nesting(character)
        if self._key in _ARGUMENT_KEYS and (was_nested or self._depth > 1):
            self._arguments.append(character)
            self.has_arguments = True
        else:
            self._field_text.append(character)

    def _track_nesting(self, character: str) -> None:
        if self._in_string:
            self._in_string = self._escaped or character != '"'
            self._escaped = character == "\\" and not self._escaped
            return
        if character == '"':
            self._in_string = True
        elif character in "{[":
            self._depth += 1
        elif character in "}]":
            self._depth -= 1
        self.malformed = self._depth < 1

    def _end_field(self, separator: str) -> None:
        text = "".join(self._field_text).strip()
        self._field_text = []
        try:
            value = json.loads(text) if text else None
        except (ValueError, RecursionError):
            self.malformed = True
            return
        # An escape can spell half a surrogate pair, which no encoding can carry.
        string = value.encode(errors="replace").decode() if isinstance(value, str) else None
        if separator == ":":
            self._key = string
            return
        if self._key == "name" and self.name is None:
            self.name = string
        elif self._key in _ARGUMENT_KEYS and string:
            # Some models write the arguments as a string of JSON.
            self._arguments.append(string)
            self.has_arguments = True
        self._key = None
        self.closed = separator == "}"
