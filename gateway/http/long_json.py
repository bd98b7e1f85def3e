"""JSON that is too long to hold or to serialize in one go. Its bytes are those of `compact_json`.

A reply is ordinary dicts and lists, in which a `LongValue` stands for each part that can grow.
"""

import json
import secrets
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pydantic_core import to_json

from gateway.http.spool import Column, Spool
from tokenline.protocol.events import compact_json

# Never sent, so no client can put it in a reply's own text.
_PLACEHOLDER = secrets.token_hex(16)
_QUOTED_PLACEHOLDER = f'"{_PLACEHOLDER}"'


def json_bytes(value: object) -> bytes:
    try:
        return to_json(value, ensure_ascii=True)
    except ValueError:
        return compact_json(value).encode()


class LongValue:
    __slots__ = ()

    def json_chunks(self) -> Iterator[bytes]:
        """Its JSON, in chunks that are each quick to make. It may be asked for more than once."""
        raise NotImplementedError


class JsonTemplate(NamedTuple):
    """JSON with a placeholder for each long value."""

    text: str
    long_values: list[LongValue]

    @classmethod
    def of(cls, value: object) -> "JsonTemplate":
        long_values: list[LongValue] = []

        def placeholder(long_value: LongValue) -> str:
            long_values.append(long_value)
            return _PLACEHOLDER

        try:
            text = to_json(value, ensure_ascii=True, fallback=placeholder).decode()
        except ValueError:
            # Half of a surrogate pair.
            long_values.clear()
            text = json.dumps(value, separators=(",", ":"), default=placeholder)
        return cls(text, long_values)

    def chunks(self) -> Iterator[bytes]:
        first, *others = self.text.split(_QUOTED_PLACEHOLDER)
        yield first.encode()
        for long_value, following_text in zip(self.long_values, others, strict=True):
            yield from long_value.json_chunks()
            yield following_text.encode()


class StringSlices(LongValue):
    """A string whose escaped text is in ranges of columns."""

    __slots__ = ("_ranges",)

    def __init__(self, ranges: Iterable[tuple[Column, int, int]]) -> None:
        self._ranges = list(ranges)

    def json_chunks(self) -> Iterator[bytes]:
        yield b'"'
        for column, start, stop in self._ranges:
            yield from column.chunks(start, stop)
        yield b'"'


class SpooledString(LongValue):
    __slots__ = ("_column",)

    def __init__(self, spool: Spool) -> None:
        self._column = Column(spool)

    def __bool__(self) -> bool:
        return bool(self._column)

    def __add__(self, other: "SpooledString") -> LongValue:
        """The two as they stand now, without a copy."""
        return StringSlices((string._column, 0, len(string._column)) for string in (self, other))

    def append(self, text: str) -> None:
        if text:
            self._column.append(json_bytes(text)[1:-1])

    def json_chunks(self) -> Iterator[bytes]:
        yield b'"'
        yield from self._column.chunks()
        yield b'"'


class SpooledArray(LongValue):
    """An array that grows by whole items."""

    __slots__ = ("_column", "_separator")

    def __init__(self, spool: Spool) -> None:
        self._column = Column(spool)
        self._separator = b""

    def append(self, item: object) -> None:
        self._column.append(self._separator + json_bytes(item))
        self._separator = b","

    def json_chunks(self) -> Iterator[bytes]:
        yield b"["
        yield from self._column.chunks()
        yield b"]"


# In an item of a `SpooledItems`, the place of the string that grows.
GROWING_TEXT = _PLACEHOLDER


class SpooledItems(LongValue):
    """An array of objects, such as tool calls, in the last of which one string is still growing."""

    __slots__ = ("_column", "_text_start", "_unwritten_end")

    def __init__(self, spool: Spool) -> None:
        self._column = Column(spool)
        self._text_start = 0
        # What follows the growing string in the last item.
        self._unwritten_end = b""

    def __bool__(self) -> bool:
        return bool(self._column)

    @property
    def num_bytes(self) -> int:
        return len(self._column)

    @property
    def last_text(self) -> LongValue:
        """The last item's string, as it stands now."""
        return StringSlices([(self._column, self._text_start, len(self._column))])

    def start_item(self, item: object) -> None:
        """`item` has `GROWING_TEXT` in one place."""
        beginning, end = json_bytes(item).split(GROWING_TEXT.encode())
        if self._column:
            self._column.append(self._unwritten_end + b",")
        self._column.append(beginning)
        self._text_start = len(self._column)
        self._unwritten_end = end

    def append_text(self, text: str) -> None:
        self._column.append(json_bytes(text)[1:-1])

    def update_item(self, item: object) -> None:
        """Takes the last item again, with changes to what follows its `GROWING_TEXT`."""
        _, self._unwritten_end = json_bytes(item).split(GROWING_TEXT.encode())

    def json_chunks(self) -> Iterator[bytes]:
        yield b"["
        yield from self._column.chunks()
        yield self._unwritten_end + b"]"
