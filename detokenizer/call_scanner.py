"""Follows one JSON tool call a character at a time, so that its arguments can stream."""

import json

_ARGUMENT_KEYS = ("arguments", "parameters")


class CallScanner:
    """Starts just inside the call's opening brace."""

    def __init__(self) -> None:
        self.name: str | None = None
        self.closed = self.broken = False
        self.has_arguments = False
        self._arguments: list[str] = []
        self._depth = 1
        self._in_string = self._escaped = False
        self._key: object = None
        self._field = ""

    @property
    def between_fields(self) -> bool:
        return self._depth == 1 and not self._in_string

    def take_arguments(self) -> str:
        """What has come since the last call, exactly as the model wrote it."""
        text, self._arguments = "".join(self._arguments), []
        return text

    def feed(self, character: str) -> None:
        if self.between_fields and character in ":,}":
            self._end_field(character)
            return
        was_nested = self._depth > 1
        if self._in_string:
            self._in_string = self._escaped or character != '"'
            self._escaped = character == "\\" and not self._escaped
        else:
            self._in_string = character == '"'
            self._depth += (character in "{[") - (character in "}]")
            self.broken = self._depth < 1
        if self._key in _ARGUMENT_KEYS and (was_nested or self._depth > 1):
            self._arguments.append(character)
            self.has_arguments = True
        else:
            self._field += character

    def _end_field(self, separator: str) -> None:
        text, self._field = self._field.strip(), ""
        try:
            value = json.loads(text) if text else None
        except (ValueError, RecursionError):
            self.broken = True
            return
        # An escape can spell half a surrogate pair, which no encoding can carry.
        value = value.encode(errors="replace").decode() if isinstance(value, str) else None
        if separator == ":":
            self._key = value
            return
        if self._key == "name" and self.name is None:
            self.name = value
        elif self._key in _ARGUMENT_KEYS and value:
            # Some models write the arguments as a string of JSON.
            self._arguments.append(value)
            self.has_arguments = True
        self._key, self.closed = None, separator == "}"
