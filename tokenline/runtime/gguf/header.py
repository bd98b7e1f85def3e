"""Reads a GGUF file's metadata and its table of tensors.

The package's GGUFReader makes two NumPy arrays for each token and each merge, which takes many seconds and
hundreds of megabytes for a large vocabulary, and it does not say what is wrong with a damaged file.
"""

import math
import os
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from gguf.constants import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from tokenline.errors import StartupError
from tokenline.runtime.gguf.parts import existing_parts

_VERSIONS = (2, 3)
_MAX_DIMENSIONS = 4
_LFS_POINTER = b"version https://git-lfs"
# The formats before GGUF, as their first bytes spell them.
_OLD_MAGICS = (b"lmgg", b"fmgg", b"tjgg", b"algg")
_STRUCT_CODES: dict[int, str] = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}


@dataclass(frozen=True)
class GgufTensor:
    path: Path
    type: GGMLQuantizationType
    # In PyTorch's order, outermost first.
    shape: tuple[int, ...]
    # From the start of the file.
    offset: int
    num_bytes: int


@dataclass(frozen=True)
class GgufHeader:
    paths: tuple[Path, ...]
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]


def read_gguf(first_part: Path) -> GgufHeader:
    """Checks that every part is there, and is as long as its tensors need."""
    return read_parts(existing_parts(first_part), lambda path: path.open("rb"))


def read_parts(paths: tuple[Path, ...], open_part: Callable[[Path], BinaryIO]) -> GgufHeader:
    parts = [_read_part(path, open_part) for path in paths]
    metadata = parts[0].metadata
    tensors: dict[str, GgufTensor] = {}
    for index, (path, part) in enumerate(zip(paths, parts, strict=True)):
        _check_place(path, part.metadata, index, len(paths))
        repeated = tensors.keys() & part.tensors.keys()
        if repeated or part.metadata.get("split.tensors.count") != metadata.get("split.tensors.count"):
            raise StartupError(f"{path} is not a part of the same model as {paths[0].name}.")
        tensors |= part.tensors
    if (expected := metadata.get("split.tensors.count", len(tensors))) != len(tensors):
        raise StartupError(
            f"The parts of {paths[0]} hold {len(tensors)} tensors, not {expected}: they are not of one model."
        )
    return GgufHeader(paths, metadata, tensors)


def _check_place(path: Path, metadata: dict[str, Any], index: int, count: int) -> None:
    stated_index, stated_count = metadata.get("split.no", 0), metadata.get("split.count") or 1
    if not isinstance(stated_index, int) or not isinstance(stated_count, int):
        raise StartupError(f"The GGUF file {path} is damaged: `split.no` and `split.count` must be integers.")
    if (stated_index, stated_count) != (index, count):
        raise StartupError(
            f"{path} is part {stated_index + 1} of {stated_count}, but is named as part {index + 1} of "
            f"{count}. The parts of a split file need names that end like -00001-of-{stated_count:05}.gguf."
        )


def _read_part(path: Path, open_part: Callable[[Path], BinaryIO]) -> GgufHeader:
    try:
        with open_part(path) as file:
            return _Parser(path, file).parse()
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error}") from error


class _Parser:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path = path
        self._file = file
        self._size = file.seek(0, os.SEEK_END)
        self._position = file.seek(0)

    def parse(self) -> GgufHeader:
        self._check_format()
        num_tensors, num_keys = self._numbers("Q", 2)
        metadata: dict[str, Any] = {}
        for _ in range(num_keys):
            key = self._string()
            if key in metadata:
                raise self._damaged(f"it has the key {key!r} twice")
            metadata[key] = self._values(self._number("I"), 1, key)[0]
        entries = [self._tensor_entry() for _ in range(num_tensors)]
        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment <= 0 or alignment & (alignment - 1):
            raise self._damaged("`general.alignment` is not a power of two")
        data_start = self._position + -self._position % alignment
        tensors: dict[str, GgufTensor] = {}
        for name, shape, type_id, offset in entries:
            if name in tensors:
                raise self._damaged(f"it has the tensor {name} twice")
            if offset % alignment:
                raise self._damaged(f"the tensor {name} is not aligned to {alignment} bytes")
            tensors[name] = self._tensor(name, shape, type_id, data_start + offset)
        end = max((tensor.offset + tensor.num_bytes for tensor in tensors.values()), default=0)
        if end > self._size:
            raise self._truncated(f"it has {self._size:,} bytes, and its tensors need {end:,}")
        return GgufHeader((self._path,), metadata, tensors)

    def _check_format(self) -> None:
        start = self._file.read(len(_LFS_POINTER))
        self._file.seek(0)
        if start == _LFS_POINTER:
            raise StartupError(f"{self._path} is a git-lfs pointer, not a GGUF file. Run `git lfs pull`.")
        magic = self._take(4)
        if magic in _OLD_MAGICS:
            raise StartupError(f"{self._path} is in the GGML format that came before GGUF. Convert it again.")
        if magic != b"GGUF":
            raise StartupError(f"{self._path} is not a GGUF file: it starts with {start!r}.")
        version = self._number("I")
        if version and not version & 0xFFFF:
            raise StartupError(
                f"{self._path} is a big-endian GGUF file. Run `gguf-convert-endian FILE little` on it."
            )
        if version not in _VERSIONS:
            raise StartupError(f"{self._path} is in GGUF version {version}; versions 2 and 3 can be read.")

    def _tensor_entry(self) -> tuple[str, tuple[int, ...], int, int]:
        name = self._string()
        num_dimensions = self._number("I")
        if num_dimensions > _MAX_DIMENSIONS:
            raise self._damaged(f"the tensor {name} has {num_dimensions} dimensions")
        shape = tuple(reversed(self._numbers("Q", num_dimensions)))
        return name, shape, self._number("I"), self._number("Q")

    def _tensor(self, name: str, shape: tuple[int, ...], type_id: int, offset: int) -> GgufTensor:
        if type_id not in GGML_QUANT_SIZES:
            raise StartupError(f"The tensor {name} in {self._path} has the unknown GGML type {type_id}.")
        ggml_type = GGMLQuantizationType(type_id)
        block_size, block_bytes = GGML_QUANT_SIZES[ggml_type]
        if (shape[-1] if shape else 1) % block_size:
            raise self._damaged(f"the rows of {name} are not whole {ggml_type.name} blocks of {block_size}")
        return GgufTensor(self._path, ggml_type, shape, offset, math.prod(shape) // block_size * block_bytes)

    def _values(self, value_type: int, count: int, key: str, depth: int = 0) -> list[Any]:
        if value_type in _STRUCT_CODES:
            return list(self._numbers(_STRUCT_CODES[value_type], count))
        if value_type == GGUFValueType.STRING:
            return [self._string() for _ in range(count)]
        if value_type == GGUFValueType.ARRAY and depth < _MAX_DIMENSIONS:
            return [self._values(self._number("I"), self._number("Q"), key, depth + 1) for _ in range(count)]
        raise self._damaged(f"the key {key!r} has a value of the unknown type {value_type}")

    def _string(self) -> str:
        # Some vocabularies hold bytes that are not UTF-8.
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="surrogateescape")

    def _number(self, code: str) -> int:
        return int(self._numbers(code, 1)[0])

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        data = self._take(struct.calcsize(code) * count)
        return struct.unpack(f"<{count}{code}", data)

    def _take(self, count: int) -> bytes:
        self._position += count
        if self._position > self._size:
            raise self._truncated(f"it ends inside its header, after {self._size:,} bytes")
        return self._file.read(count)

    def _truncated(self, detail: str) -> StartupError:
        return StartupError(f"The GGUF file {self._path} is truncated: {detail}. Download it again.")

    def _damaged(self, detail: str) -> StartupError:
        return StartupError(f"The GGUF file {self._path} is damaged: {detail}.")
