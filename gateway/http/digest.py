"""The digest that tells whether a retry has the same route and body. It is stored, so it never changes."""

import hashlib
import json
from collections.abc import Iterator
from itertools import groupby
from json.encoder import encode_basestring_ascii
from typing import Any

from gateway.turns import take_turn

_HEX_DIGITS = 32
_NUMBERS_PER_PIECE = 256
_CHARACTERS_PER_PIECE = 16 << 10
# A turn ends after this much JSON, or this many pieces of it.
_CHARACTERS_PER_TURN = 256 << 10
_PIECES_PER_TURN = 16 << 10
# All else is a number, a boolean or null, and so is short.
_SIZED_TYPES = frozenset({str, list, dict})

# Text, or the parts of a nested value.
_Parts = Iterator["str | _Parts"]


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:_HEX_DIGITS]


async def digest_in_turns(value: Any) -> str:
    """The same as `digest_of`, which for a large value can hold the event loop for seconds.

    It returns at the start of a fresh turn.
    """
    digest = hashlib.sha256()
    await take_turn()
    for text in _pages(_pieces(value)):
        digest.update(text.encode())
        await take_turn()
    return digest.hexdigest()[:_HEX_DIGITS]


def _pages(pieces: Iterator[str]) -> Iterator[str]:
    page: list[str] = []
    num_characters = 0
    for piece in pieces:
        page.append(piece)
        num_characters += len(piece)
        if num_characters >= _CHARACTERS_PER_TURN or len(page) >= _PIECES_PER_TURN:
            yield "".join(page)
            page, num_characters = [], 0
    yield "".join(page)


def _pieces(value: Any) -> Iterator[str]:
    """`json.dumps(value, sort_keys=True)`, a little at a time.

    With a stack, since recursive generators would hand each piece up through every level.
    """
    stack: list[_Parts] = [iter([_part(value)])]
    while stack:
        for part in stack[-1]:
            if isinstance(part, str):
                yield part
            else:
                stack.append(part)
                break
        else:
            stack.pop()


def _part(value: Any) -> str | _Parts:
    if isinstance(value, str):
        return encode_basestring_ascii(value) if len(value) <= _CHARACTERS_PER_PIECE else _string_parts(value)
    if isinstance(value, dict):
        return _object_parts(value)
    if isinstance(value, list):
        return _array_parts(value)
    return json.dumps(value)


def _string_parts(text: str) -> _Parts:
    yield '"'
    for start in range(0, len(text), _CHARACTERS_PER_PIECE):
        yield encode_basestring_ascii(text[start : start + _CHARACTERS_PER_PIECE])[1:-1]
    yield '"'


def _object_parts(members: dict[str, Any]) -> _Parts:
    yield "{"
    for index, name in enumerate(sorted(members)):
        if index:
            yield ", "
        yield _part(name)
        yield ": "
        yield _part(members[name])
    yield "}"


def _array_parts(elements: list[Any]) -> _Parts:
    yield "["
    for index, part in enumerate(_element_parts(elements)):
        if index:
            yield ", "
        yield part
    yield "]"


def _element_parts(elements: list[Any]) -> _Parts:
    """A run of numbers is one part."""
    for start in range(0, len(elements), _NUMBERS_PER_PIECE):
        page = elements[start : start + _NUMBERS_PER_PIECE]
        if _SIZED_TYPES.isdisjoint(map(type, page)):
            yield json.dumps(page)[1:-1]
            continue
        for is_sized, run in groupby(page, lambda element: type(element) in _SIZED_TYPES):
            run_elements = list(run)
            yield from map(_part, run_elements) if is_sized else [json.dumps(run_elements)[1:-1]]
