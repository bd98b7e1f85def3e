"""Rewrites values in Python's syntax, or one like it, as JSON while they come."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass

from detokenizer.parsers.calls import json_string_content
from detokenizer.parsers.reader import Mismatch, Reader, Reading, Write

_CLOSERS = {"{": "}", "[": "]", "(": ")"}
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_CONSTANTS = PYTHON_CONSTANTS | {name: name for name in PYTHON_CONSTANTS.values()}
_ESCAPES = dict(zip("abfnrtv\\'\"", "\a\b\f\n\r\t\v\\'\"", strict=True)) | {"\n": ""}
_NUM_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_HEX_DIGITS = re.compile(r"[0-9a-fA-F]*")
_MAX_WORD_LENGTH = 256


@dataclass(frozen=True)
class Syntax:
    # What a key or a value with no quotes is made of.
    key: re.Pattern[str]
    word: re.Pattern[str]
    # A quote within which nothing is escaped.
    raw_quote: str | None = None
    # Whether a word that is no number or constant is a string.
    has_bare_strings: bool = False


PYTHON = Syntax(key=re.compile(r"[\w.-]*"), word=re.compile(r"[\w.+-]*"))


def copy_literal(reader: Reader, write: Write, syntax: Syntax, is_call: bool = False) -> Reading[None]:
    """With `is_call`, the value is `(key=value, ...)`, which becomes an object."""
    # A stack and not recursion, so that a token costs the same at any depth. Of each open bracket: its
    # closer, and what follows a key in it.
    stack: list[tuple[str, str | None]] = []
    while True:
        yield from reader.take_space()
        if opener := (yield from reader.skip(*_CLOSERS)):
            after_key = "=" if is_call and not stack else ":" if opener == "{" else None
            stack.append((_CLOSERS[opener], after_key))
            write("{" if after_key else "[")
        elif not (yield from _copy_string(reader, write, syntax)):
            word = yield from reader.take_run(syntax.word, _MAX_WORD_LENGTH)
            write(_scalar(word.strip(), syntax))

        is_first = opener is not None
        while stack:
            closer, after_key = stack[-1]
            yield from reader.take_space()
            has_comma = not is_first and (yield from reader.skip(","))
            yield from reader.take_space()
            if not (yield from reader.skip(closer)):
                break
            stack.pop()
            write("}" if after_key else "]")
            is_first = False
        if not stack:
            return
        if not is_first:
            if not has_comma:
                raise Mismatch
            write(", ")
        if after_key:
            yield from _copy_key(reader, write, syntax, after_key)


def _copy_key(reader: Reader, write: Write, syntax: Syntax, after_key: str) -> Reading[None]:
    if not (yield from _copy_string(reader, write, syntax)):
        key = yield from reader.take_run(syntax.key, _MAX_WORD_LENGTH)
        if not key:
            raise Mismatch
        write(f'"{json_string_content(key.strip())}"')
    yield from reader.take_space()
    yield from reader.expect(after_key)
    write(": ")


def _scalar(word: str, syntax: Syntax) -> str:
    if word in _CONSTANTS:
        return _CONSTANTS[word]
    number_types: tuple[Callable[[str], float], ...] = (int, float)
    for number_type in number_types:
        try:
            number = number_type(word)
        except ValueError:
            continue
        if math.isfinite(number):
            return json.dumps(number)
    if word and syntax.has_bare_strings:
        return f'"{json_string_content(word)}"'
    raise Mismatch


def _copy_string(reader: Reader, write: Write, syntax: Syntax) -> Reading[bool]:
    """False if no string is next."""
    quote = yield from reader.skip(*filter(None, [syntax.raw_quote]), '"""', "'''", '"', "'")
    if not quote:
        return False
    write('"')
    markers = (quote,) if quote == syntax.raw_quote else (quote, "\\")
    while True:
        yield from reader.copy_until(markers, lambda text: write(json_string_content(text)), with_hidden=True)
        if (yield from reader.expect(*markers)) == quote:
            write('"')
            return True
        write((yield from _read_escape(reader)))


def _read_escape(reader: Reader) -> Reading[str]:
    """What follows a backslash, as JSON spells it."""
    if (yield from reader.at_end()):
        raise Mismatch
    letter = reader.take()
    if letter not in _NUM_HEX_DIGITS:
        return json_string_content(_ESCAPES.get(letter, "\\" + letter))
    digits = yield from reader.take_run(_HEX_DIGITS, _NUM_HEX_DIGITS[letter])
    if len(digits) < _NUM_HEX_DIGITS[letter] or int(digits, 16) > 0x10FFFF:
        return json_string_content("\\" + letter + digits)
    return json.dumps(chr(int(digits, 16)))[1:-1]
