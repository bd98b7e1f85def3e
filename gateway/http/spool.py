"""Holds the growing parts of one reply: in memory while they are small, then in a temporary file."""

import asyncio
import logging
import os
import tempfile
from array import array
from collections import deque
from collections.abc import Iterator
from typing import IO, ClassVar

from tokenline.errors import Overloaded

logger = logging.getLogger(__name__)

MAX_BYTES_IN_MEMORY = 1 << 20
_CHUNK_BYTES = 64 << 10
_FIRST_REGION_BYTES = 4096
_BYTES_PER_FREE_SPACE_CHECK = 1 << 20


class Spool:
    """Makes columns, which may grow in any order. Close it when the reply has been sent."""

    # Of all the spools in this process.
    _total_bytes_on_disk: ClassVar[int] = 0

    def __init__(self) -> None:
        self._bytes_in_memory = 0
        # Those with bytes in memory, the one that has had them longest first.
        self._buffered_columns: deque[Column] = deque()
        self._file: IO[bytes] | None = None
        self._file_size = 0
        self._bytes_on_disk = 0
        self._check_free_space_at = 0

    def close(self) -> None:
        self._buffered_columns.clear()
        if self._file is not None:
            # Freeing a large file's pages takes a while.
            asyncio.get_running_loop().run_in_executor(None, self._file.close)
            self._file = None
            Spool._total_bytes_on_disk -= self._bytes_on_disk

    def _spill(self) -> None:
        """Only as much as it must, so that the writes are spread evenly over the appends."""
        try:
            while self._bytes_in_memory > MAX_BYTES_IN_MEMORY:
                self._bytes_in_memory -= self._buffered_columns.popleft()._write_buffer()
        except OSError as error:
            logger.warning("Cannot keep a long reply in a temporary file: %s", error)
            raise Overloaded(
                "The gateway has no room for this reply in its temporary directory (TMPDIR). "
                "Try again later, or stream it."
            ) from error

    def _reserve(self, size: int) -> int:
        """Gives a region's offset. The file is sparse, so a region takes no space until it is written."""
        self._file_size += size
        return self._file_size - size

    def _write(self, data: memoryview, offset: int) -> int:
        if self._file is None:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        if self._bytes_on_disk >= self._check_free_space_at:
            self._check_free_space_at = self._bytes_on_disk + _BYTES_PER_FREE_SPACE_CHECK
            # Redis may keep its files on the same disk.
            disk = os.fstatvfs(self._file.fileno())
            if disk.f_blocks and Spool._total_bytes_on_disk >= disk.f_bavail * disk.f_frsize:
                raise OSError("replies already take half of the free space")
        num_written = os.pwrite(self._file.fileno(), data, offset)
        self._bytes_on_disk += num_written
        Spool._total_bytes_on_disk += num_written
        return num_written

    def _read(self, offset: int, size: int) -> bytes:
        assert self._file is not None
        return os.pread(self._file.fileno(), size, offset)


class Column:
    """Bytes that grow at the end. In the file they fill regions that double in size, so the index is tiny."""

    __slots__ = ("_buffer", "_region_offsets", "_size_on_disk", "_spool")

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._size_on_disk = 0
        self._region_offsets = array("q")
        # What follows the bytes on disk.
        self._buffer = bytearray()

    def __len__(self) -> int:
        return self._size_on_disk + len(self._buffer)

    def append(self, data: bytes) -> None:
        spool = self._spool
        if data and not self._buffer:
            spool._buffered_columns.append(self)
        self._buffer += data
        spool._bytes_in_memory += len(data)
        if spool._bytes_in_memory > MAX_BYTES_IN_MEMORY:
            spool._spill()

    def chunks(self, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        stop = len(self) if stop is None else stop
        while start < stop:
            size = min(stop - start, _CHUNK_BYTES)
            if start < self._size_on_disk:
                offset, room = self._locate(start)
                chunk = self._spool._read(offset, min(size, room, self._size_on_disk - start))
            else:
                index = start - self._size_on_disk
                chunk = bytes(self._buffer[index : index + size])
            if not chunk:
                raise EOFError("A spooled column is shorter than what was written to it.")
            start += len(chunk)
            yield chunk

    def _write_buffer(self) -> int:
        buffer = self._buffer
        self._buffer = bytearray()
        unwritten = memoryview(buffer)
        while unwritten:
            offset, room = self._locate(self._size_on_disk)
            num_written = self._spool._write(unwritten[:room], offset)
            self._size_on_disk += num_written
            unwritten = unwritten[num_written:]
        return len(buffer)

    def _locate(self, position: int) -> tuple[int, int]:
        """A position's offset in the file, and how many bytes its region has from there on."""
        region = (position // _FIRST_REGION_BYTES + 1).bit_length() - 1
        region_size = _FIRST_REGION_BYTES << region
        if region == len(self._region_offsets):
            self._region_offsets.append(self._spool._reserve(region_size))
        within_region = position - (region_size - _FIRST_REGION_BYTES)
        return self._region_offsets[region] + within_region, region_size - within_region
