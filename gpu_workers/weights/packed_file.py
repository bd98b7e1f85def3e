"""One rank's packed model as a file: its tensors, then a manifest of the objects around them, then a footer.

The manifest is a pickle that can name only the worker's own dataclasses. Only the release that wrote a file
reads it, so the format has no version.
"""

import io
import mmap
import os
import pickle
import struct
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import is_dataclass
from typing import Any, BinaryIO

import torch
import xxhash

# Where the manifest starts, and the checksum.
_FOOTER = struct.Struct("<Q16s")
_TENSOR_ALIGNMENT = 64
# What one thread verifies at a time. Writes of whole huge pages also let the page cache use those.
_PIECE_BYTES = 16 << 20


class DamagedFile(Exception):
    pass


class PackedFileWriter:
    def __init__(self, model: object) -> None:
        manifest = io.BytesIO()
        pickler = _ManifestPickler(manifest)
        pickler.dump(model)
        self._tensors = list(pickler.tensors.values())
        self._manifest = manifest.getvalue()
        self._manifest_start = pickler.end
        self.num_bytes = pickler.end + len(self._manifest) + _FOOTER.size

    def write(self, file: BinaryIO, key: str) -> None:
        pieces = _PieceWriter(file)
        for tensor in self._tensors:
            if tensor.nbytes:
                pieces.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
                pieces.write(memoryview(bytes(-tensor.nbytes % _TENSOR_ALIGNMENT)))
        pieces.write(memoryview(self._manifest))
        pieces.flush()
        file.write(_FOOTER.pack(self._manifest_start, _checksum(key, self._manifest_start, pieces.digests)))


def map_packed_file(file: BinaryIO, key: str, threads: int) -> Any:
    """Verifies every byte. The tensors are the file's pages, which all who map it share."""
    body_bytes = os.fstat(file.fileno()).st_size - _FOOTER.size
    if body_bytes <= 0:
        raise DamagedFile
    memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    body = memoryview(memory)[:body_bytes]
    manifest_start, checksum = _FOOTER.unpack_from(memory, body_bytes)
    pieces = [body[start : start + _PIECE_BYTES] for start in range(0, body_bytes, _PIECE_BYTES)]
    with ThreadPoolExecutor(threads) as pool:
        digests = list(pool.map(xxhash.xxh3_128_digest, pieces))
    if checksum != _checksum(key, manifest_start, digests):
        raise DamagedFile
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        file_bytes = torch.frombuffer(memory, dtype=torch.uint8)
    return _ManifestUnpickler(io.BytesIO(body[manifest_start:]), file_bytes).load()


def _checksum(key: str, manifest_start: int, digests: list[bytes]) -> bytes:
    """With the key, so that a file is of no use under another's name."""
    return xxhash.xxh3_128_digest(f"{key} {manifest_start} ".encode() + b"".join(digests))


class _PieceWriter:
    def __init__(self, file: BinaryIO) -> None:
        self.digests: list[bytes] = []
        self._file = file
        self._piece = memoryview(bytearray(_PIECE_BYTES))
        self._filled = 0

    def write(self, data: memoryview) -> None:
        while data:
            count = min(len(data), _PIECE_BYTES - self._filled)
            self._piece[self._filled : self._filled + count] = data[:count]
            self._filled += count
            data = data[count:]
            if self._filled == _PIECE_BYTES:
                self.flush()

    def flush(self) -> None:
        if piece := self._piece[: self._filled]:
            self.digests.append(xxhash.xxh3_128_digest(piece))
            self._file.write(piece)
        self._filled = 0


class _ManifestPickler(pickle.Pickler):
    """Gives each tensor a place in the file, once however many layers share it."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self.tensors: dict[int, torch.Tensor] = {}
        self.end = 0
        self._starts: dict[int, int] = {}

    def persistent_id(self, value: object) -> tuple[int, str, tuple[int, ...]] | None:
        if not isinstance(value, torch.Tensor):
            return None
        if id(value) not in self.tensors:
            self.tensors[id(value)], self._starts[id(value)] = value, self.end
            self.end += value.nbytes + -value.nbytes % _TENSOR_ALIGNMENT
        return self._starts[id(value)], str(value.dtype).removeprefix("torch."), tuple(value.shape)


class _ManifestUnpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, file_bytes: torch.Tensor) -> None:
        super().__init__(file)
        self._file_bytes = file_bytes

    def persistent_load(self, place: tuple[int, str, tuple[int, ...]]) -> torch.Tensor:
        start, dtype_name, shape = place
        dtype = getattr(torch, dtype_name)
        end = start + torch.Size(shape).numel() * dtype.itemsize
        return self._file_bytes[start:end].view(dtype).view(shape)

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("builtins", "range"):
            return range
        found = getattr(sys.modules.get(module), name, None)
        if not (
            isinstance(found, type) and is_dataclass(found) and found.__module__.startswith("gpu_workers.")
        ):
            raise DamagedFile
        return found
