"""Tensors as flat lists, and their raw form: little-endian, with a length before each string."""

import math
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tokenline.errors import InvalidRequest

_STRUCT_CODES = {
    "BOOL": "?",
    "INT8": "b",
    "INT16": "h",
    "INT32": "i",
    "INT64": "q",
    "UINT8": "B",
    "UINT16": "H",
    "UINT32": "I",
    "UINT64": "Q",
    "FP16": "e",
    "FP32": "f",
    "FP64": "d",
}
_STRING_LENGTH = struct.Struct("<I")
_MAX_DIMS = 8


@dataclass(frozen=True)
class Tensor:
    name: str
    datatype: str
    shape: tuple[int, ...]
    # Row-major. BYTES are held as text.
    values: list[Any]

    def __post_init__(self) -> None:
        if self.datatype != "BYTES" and self.datatype not in _STRUCT_CODES:
            raise InvalidRequest(
                f"`{self.name}` has the unsupported datatype {self.datatype[:20]}.", self.name
            )
        shape_is_valid = len(self.shape) <= _MAX_DIMS and all(size >= 0 for size in self.shape)
        if not shape_is_valid or math.prod(self.shape) != len(self.values):
            shape = list(self.shape[: _MAX_DIMS + 1])
            raise InvalidRequest(
                f"`{self.name}` has {len(self.values)} values for the shape {shape}.", self.name
            )

    @classmethod
    def from_raw(cls, name: str, datatype: str, shape: tuple[int, ...], raw: bytes) -> "Tensor":
        try:
            values = _unpack_strings(raw) if datatype == "BYTES" else _unpack_numbers(raw, datatype)
        except (struct.error, UnicodeDecodeError) as error:
            raise InvalidRequest(
                f"The bytes of `{name}` are not {datatype[:20]} values: {error}.", name
            ) from None
        return cls(name, datatype, shape, values)

    def raw(self) -> bytes:
        if self.datatype == "BYTES":
            return pack_strings(text.encode() for text in self.values)
        return struct.pack(f"<{len(self.values)}{_STRUCT_CODES[self.datatype]}", *self.values)


def pack_strings(strings: Iterable[bytes]) -> bytes:
    return b"".join(_STRING_LENGTH.pack(len(string)) + string for string in strings)


def flatten(data: Any) -> list[Any]:
    """JSON data may be nested or flat."""
    if not isinstance(data, list):
        return [data]
    return [value for part in data for value in flatten(part)]


def _unpack_numbers(raw: bytes, datatype: str) -> list[Any]:
    # An unknown datatype is read as bytes, and then refused by `Tensor`.
    code = _STRUCT_CODES.get(datatype, "B")
    count = len(raw) // struct.calcsize(f"<{code}")
    return list(struct.unpack(f"<{count}{code}", raw))


def _unpack_strings(raw: bytes) -> list[str]:
    strings = []
    offset = 0
    while offset < len(raw):
        (length,) = _STRING_LENGTH.unpack_from(raw, offset)
        offset += _STRING_LENGTH.size
        (string,) = struct.unpack_from(f"{length}s", raw, offset)
        offset += length
        strings.append(string.decode())
    return strings
