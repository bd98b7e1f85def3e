"""Reads calls written as `{"name": ..., "arguments": {...}}`, and passes the arguments on as they are."""

import json
import re

from detokenizer.parsers.calls import CallWriter, ToolParser, json_string_content, read_list
from detokenizer.parsers.reader import Mismatch, Reader, Reading, Write

_ARGUMENT_KEYS = ("arguments", "parameters")
_OTHER_KEYS = ("type", "id")
_IN_STRING = re.compile(r'[^"\\\x00-\x1f]*')
# Space, punctuation, and what numbers, true, false and null are made of.
_BETWEEN_STRINGS = re.compile(r"[ \t\r\n,:0-9.+\-Eaeflnrstu]*")
_SCALAR = re.compile(r"[\w.+-]*")
_MAX_SCALAR_LENGTH = 64


def read_json_calls(reader: Reader, call: CallWriter) -> Reading[None]:
    """One call, or a list of them."""
    yield from reader.take_space()
    if (yield from reader.peek("[")):
        yield from read_list(reader, call, read_json_call)
    else:
        yield from read_json_call(reader, call)


def read_json_call(reader: Reader, call: CallWriter) -> Reading[None]:
    yield from reader.expect("{")
    has_arguments = False
    while True:
        yield from reader.take_space()
        key = yield from _read_string(reader)
        if not call.is_marked and key not in ("name", *_ARGUMENT_KEYS, *_OTHER_KEYS):
            raise Mismatch
        yield from reader.take_space()
        yield from reader.expect(":")
        yield from reader.take_space()
        if key == "name" and call.name is None:
            call.set_name((yield from _read_string(reader)))
        elif key in _ARGUMENT_KEYS and not has_arguments:
            has_arguments = True
            yield from _read_arguments(reader, call)
        else:
            yield from _skip_value(reader)
        yield from reader.take_space()
        if (yield from reader.expect(",", "}")) == "}":
            break
    if call.may_be_answer and not has_arguments:
        raise Mismatch
    call.end()


def read_json_arguments(reader: Reader, call: CallWriter) -> Reading[None]:
    """The rest of a call whose name came first."""
    yield from reader.take_space()
    yield from _read_arguments(reader, call)
    call.end()


def _read_arguments(reader: Reader, call: CallWriter) -> Reading[None]:
    start = yield from reader.peek("{", '"')
    if start == "{":
        yield from _copy_nested(reader, call.write)
    elif start:
        # Some models write the arguments as a string of JSON.
        call.write((yield from _read_string(reader)))
    else:
        yield from reader.expect("null")


def _skip_value(reader: Reader) -> Reading[None]:
    if (yield from reader.peek("{", "[", '"')):
        yield from _copy_nested(reader, lambda _: None)
    else:
        yield from reader.take_run(_SCALAR, _MAX_SCALAR_LENGTH)


def _copy_nested(reader: Reader, write: Write) -> Reading[None]:
    """An object, an array or a string."""
    depth = 0
    while True:
        if (yield from reader.peek('"')):
            yield from _copy_string(reader, write)
        else:
            bracket = yield from reader.expect("{", "}", "[", "]")
            depth += 1 if bracket in "{[" else -1
            write(bracket)
        if not depth:
            return
        yield from reader.copy_run(_BETWEEN_STRINGS, write)


def _copy_string(reader: Reader, write: Write) -> Reading[None]:
    write((yield from reader.expect('"')))
    while character := (yield from reader.copy_run(_IN_STRING, write)):
        reader.take()
        if character == '"':
            write(character)
            return
        if character != "\\":
            # Models often leave a line break unescaped.
            write(json_string_content(character))
        elif not (yield from reader.at_end()):
            write(character + reader.take())
    raise Mismatch


def _read_string(reader: Reader) -> Reading[str]:
    pieces: list[str] = []
    yield from _copy_string(reader, pieces.append)
    try:
        string: str = json.loads("".join(pieces))
    except ValueError:
        raise Mismatch from None
    # An escape can spell half a surrogate pair, which no encoding can carry.
    return string.encode(errors="replace").decode()


TOOLS = ToolParser(read_json_calls, leading_starts=("{", "["), separators=(";", ","))
