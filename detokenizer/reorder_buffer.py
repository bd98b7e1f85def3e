"""Holds each sequence group's events until their turn in the log comes.

A group that a worker ran early can be a whole reply ahead of the others, and `best_of` keeps everything to
the end. So all but a few events of each group wait in a temporary file.
"""

import os
from collections import defaultdict, deque
from contextlib import suppress
from tempfile import SpooledTemporaryFile

import msgpack

from tokenline.protocol.events import Event

# An event, if any, and whether it is the last of its group's position. A step of beam search has many.
BufferedEvent = tuple[Event | None, bool]

_EVENTS_PER_PAGE = 16
_MAX_UNWRITTEN_BYTES = 1 << 20


class _GroupQueue:
    """Oldest first: `head`, the pages in the file, then `tail`."""

    __slots__ = ("head", "pages", "tail")

    def __init__(self) -> None:
        self.head: deque[BufferedEvent] = deque()
        # The offset and length of each.
        self.pages: deque[tuple[int, int]] = deque()
        self.tail: list[BufferedEvent] = []


class ReorderBuffer:
    """`push` and `pop` raise OSError when the temporary folder is full or cannot be written."""

    def __init__(self) -> None:
        self.spooled_bytes = 0
        self._queues: defaultdict[int, _GroupQueue] = defaultdict(_GroupQueue)
        self._file: SpooledTemporaryFile[bytes] | None = None

    def push(self, seq_group: int, item: BufferedEvent) -> None:
        queue = self._queues[seq_group]
        if len(queue.head) < _EVENTS_PER_PAGE and not queue.pages and not queue.tail:
            queue.head.append(item)
            return
        queue.tail.append(item)
        if len(queue.tail) == _EVENTS_PER_PAGE:
            queue.pages.append(self._write_page(queue.tail))
            queue.tail = []

    def pop(self, seq_group: int) -> BufferedEvent | None:
        queue = self._queues[seq_group]
        if queue.head:
            return queue.head.popleft()
        if queue.pages:
            queue.head.extend(self._read_page(*queue.pages.popleft()))
        elif queue.tail:
            queue.head.extend(queue.tail)
            queue.tail = []
        else:
            return None
        return queue.head.popleft()

    def close(self) -> None:
        if self._file is not None:
            with suppress(OSError):
                self._file.close()

    def _write_page(self, items: list[BufferedEvent]) -> tuple[int, int]:
        if self._file is None:
            self._file = SpooledTemporaryFile(_MAX_UNWRITTEN_BYTES)  # noqa: SIM115
        offset = self._file.seek(0, os.SEEK_END)
        length = self._file.write(msgpack.packb(items))
        self.spooled_bytes += length
        return offset, length

    def _read_page(self, offset: int, length: int) -> list[BufferedEvent]:
        assert self._file is not None
        self._file.seek(offset)
        self.spooled_bytes -= length
        items: list[BufferedEvent] = msgpack.unpackb(self._file.read(length))
        return items
