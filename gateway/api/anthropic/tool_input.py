"""Finds the whole, valid members of a tool call's arguments, which a model may cut short or write badly."""

import json
import re
from collections.abc import Iterator
from enum import Enum, auto

from tokenline.schemas.limits import MAX_FREE_FORM_DEPTH

# The longest number that is waited for.
_MAX_SCALAR_CHARACTERS = 400
_SURROGATE_PAIR_CHARACTERS = len(r"\ud83d\ude00")

_WHITESPACE = re.compile(r"[ \t\r\n]+")
_WORD = re.compile(r"[-+.0-9A-Za-z]+")
_SCALAR = re.compile(r"true|false|null|-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")
_STRING_TEXT = re.compile(
    r"""[^"\\\x00-\x1f]+ | \\["\\/bfnrt] | \\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}
    | \\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}""",
    re.VERBOSE,
)
_UNFINISHED_ESCAPE = re.compile(r"\\(?:u[0-9a-fA-F]{0,4}(?:\\(?:u[0-9a-fA-F]{0,3})?)?)?")


class _Expect(Enum):
    OBJECT = auto()
    KEY = auto()
    COLON = auto()
    VALUE = auto()
    COMMA = auto()
    # The object has ended, or is malformed from here on.
    NOTHING = auto()


class ToolInputScanner:
    """Rewrites a JSON object without its whitespace, up to its first mistake.

    The output up to the end of any member, followed by `closing`, is a valid object. A member that never
    ends is to be dropped: half of a command or a path is worse than none.
    """

    def __init__(self) -> None:
        self._expect = _Expect.OBJECT
        self._in_string = False
        self._is_just_opened = False
        # What closes each open object and array.
        self._closers: list[str] = []
        # The start of a number, a literal or an escape.
        self._unread = ""
        self._has_members = False

    @property
    def closing(self) -> str:
        return "}" if self._has_members else "{}"

    def scan(self, text: str) -> Iterator[tuple[str, bool]]:
        """Yields pieces of output, each with whether a member of the outermost object ends with it."""
        text = self._unread + text
        position = 0
        pieces = []
        while position < len(text) and self._expect is not _Expect.NOTHING:
            piece, end = (self._read_in_string if self._in_string else self._read_token)(text, position)
            if end == position:
                break
            position = end
            pieces.append(piece)
            if piece and self._is_after_member():
                self._has_members = True
                yield "".join(pieces), True
                pieces = []
        self._unread = "" if self._expect is _Expect.NOTHING else text[position:]
        if pieces:
            yield "".join(pieces), False

    def _is_after_member(self) -> bool:
        return self._expect is _Expect.COMMA and len(self._closers) == 1 and not self._in_string

    def _read_in_string(self, text: str, position: int) -> tuple[str, int]:
        """Gives the output and where to go on, which is `position` if more text is needed."""
        if match := _STRING_TEXT.match(text, position):
            return match[0], match.end()
        if text[position] == '"':
            self._in_string = False
            return '"', position + 1
        if len(text) - position < _SURROGATE_PAIR_CHARACTERS and _UNFINISHED_ESCAPE.fullmatch(text, position):
            return "", position
        # A raw line break, or a backslash that begins no valid escape, stands for itself.
        return json.dumps(text[position])[1:-1], position + 1

    def _read_token(self, text: str, position: int) -> tuple[str, int]:
        if match := _WHITESPACE.match(text, position):
            return "", match.end()
        token = text[position]
        if match := _WORD.match(text, position):
            token = match[0]
            if match.end() == len(text) and len(token) <= _MAX_SCALAR_CHARACTERS:
                return "", position
        self._expect = self._after(token)
        self._is_just_opened = token in ("{", "[")
        return "" if self._expect is _Expect.NOTHING else token, position + len(token)

    def _after(self, token: str) -> _Expect:
        expect, closers = self._expect, self._closers
        if closers and token == closers[-1] and (expect is _Expect.COMMA or self._is_just_opened):
            closers.pop()
            return _Expect.COMMA if closers else _Expect.NOTHING
        match expect, token:
            case _Expect.OBJECT | _Expect.VALUE, "{" if len(closers) < MAX_FREE_FORM_DEPTH:
                closers.append("}")
                return _Expect.KEY
            case _Expect.VALUE, "[" if len(closers) < MAX_FREE_FORM_DEPTH:
                closers.append("]")
                return _Expect.VALUE
            case _Expect.KEY | _Expect.VALUE, '"':
                self._in_string = True
                return _Expect.COLON if expect is _Expect.KEY else _Expect.COMMA
            case _Expect.VALUE, _ if len(token) <= _MAX_SCALAR_CHARACTERS and _SCALAR.fullmatch(token):
                return _Expect.COMMA
            case _Expect.COLON, ":":
                return _Expect.VALUE
            case _Expect.COMMA, ",":
                return _Expect.KEY if closers[-1] == "}" else _Expect.VALUE
        return _Expect.NOTHING
