"""Parses JSON text, unless it holds too much.

Parsing cannot be interrupted, and 8 MiB of `[],` becomes 200 MB of lists. So what the text holds is
counted first, which is cheap.
"""

from typing import Any

from pydantic_core import from_json

from tokenline.errors import InvalidRequest
from tokenline.schemas.limits import MAX_JSON_NODES, MAX_JSON_VALUES, MAX_PROMPT_TOKENS
from tokenline.schemas.paused_gc import paused_gc

_PAGE_BYTES = 64 << 10
_TOO_MANY_NODES = f"{MAX_JSON_NODES} JSON strings, keys, arrays and objects"
_TOO_MANY_VALUES = f"{MAX_JSON_VALUES} JSON values. Prompts may have {MAX_PROMPT_TOKENS} token ids in all"


def parse_json(text: bytes) -> Any:
    """Raises ValueError for text that is not JSON, and InvalidRequest for too much of it."""
    if len(text) <= _PAGE_BYTES:
        return from_json(text)
    if excess := _find_excess(text):
        offset, limit = excess
        param = _field_at(text, offset)
        subject = f"`{param}` takes the body" if param else "The body is"
        raise InvalidRequest(f"{subject} over the limit of {limit}.", param)
    return _parse_large(text)


def _find_excess(text: bytes) -> tuple[int, str] | None:
    """An offset by which a limit has been passed, and that limit. What is inside a string is not counted."""
    # Every quote that is left opens or closes a string.
    unescaped = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    quotes = containers = commas = 0
    for start in range(0, len(text), _PAGE_BYTES):
        end = start + _PAGE_BYTES
        pieces = unescaped[start:end].split(b'"')
        first_outside_a_string = quotes % 2
        structure = b"".join(pieces[first_outside_a_string::2])
        quotes += len(pieces) - 1
        containers += structure.count(b"[") + structure.count(b"{")
        commas += structure.count(b",")
        if quotes // 2 + containers > MAX_JSON_NODES:
            return end, _TOO_MANY_NODES
        if commas >= MAX_JSON_VALUES:
            return end, _TOO_MANY_VALUES
    return None


def _field_at(text: bytes, offset: int) -> str | None:
    """The top-level field that is open a page before `offset`, where no limit had been passed yet."""
    head = _parse_large(text[: offset - _PAGE_BYTES], allow_partial=True)
    if not head or not isinstance(head, dict):
        return None
    name: str = next(reversed(head))
    return name[:200]


def _parse_large(text: bytes, allow_partial: bool = False) -> Any:
    # The cache of strings doubles the time for keys that all differ.
    with paused_gc():
        return from_json(text, allow_partial=allow_partial, cache_strings=False)
