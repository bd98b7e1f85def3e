"""Reads a custom tool's input out of the arguments that the model writes for it, as they come."""

import json
import re

# Under any key, since a model may misname the only one.
_OPENING = re.compile(r'\s*\{\s*"\w+"\s*:\s*"')
_MAX_OPENING_CHARACTERS = 128
# The first half of a surrogate pair waits to see what follows it.
_PIECE = re.compile(
    r"""
    (?P<plain>[^"\\]+)
    | (?P<escape>\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}
        | \\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}
        | \\["\\/bfnrt])
    """,
    re.VERBOSE,
)
_LONGEST_ESCAPE = len(r"\ud83d\ude00")


class CustomInputDecoder:
    """Gives the string in `{"input": "..."}`. Arguments of another form are the input as they stand."""

    def __init__(self) -> None:
        self._held = ""
        self._state = "opening"

    def decode(self, arguments: str, is_last: bool = False) -> str:
        self._held += arguments
        if self._state == "opening":
            if opening := _OPENING.match(self._held, endpos=_MAX_OPENING_CHARACTERS):
                self._held = self._held[opening.end() :]
                self._state = "string"
            elif is_last or len(self._held) >= _MAX_OPENING_CHARACTERS:
                self._state = "verbatim"
            else:
                return ""
        if self._state == "string":
            return self._decode_string(is_last)
        text, self._held = self._held, ""
        return text if self._state == "verbatim" else ""

    def _decode_string(self, is_last: bool) -> str:
        held, position, pieces = self._held, 0, []
        while position < len(held):
            if piece := _PIECE.match(held, position):
                pieces.append(piece["plain"] or json.loads(f'"{piece["escape"]}"'))
                position = piece.end()
            elif held[position] == '"':
                self._state = "closed"
                break
            elif is_last or len(held) - position >= _LONGEST_ESCAPE:
                # Not an escape of JSON's, so the model meant the backslash.
                pieces.append("\\")
                position += 1
            else:
                break
        self._held = held[position:]
        return "".join(pieces)
