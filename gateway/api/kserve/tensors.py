"""Tensors as flat lists, and their raw form: little-endian, with a length before each string."""

import math
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from operator import countOf
from typing import Any

from tokenline.errors import InvalidRequest
from tokenline.schemas.limits import (
    MAX_NAME_CHARACTERS,
    MAX_OPTION_VALUES,
    MAX_PROMPT_TOKENS,
    MAX_TENSOR_DIMS,
)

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
        shape_is_valid = len(self.shape) <= MAX_TENSOR_DIMS and all(size >= 0 for size in self.shape)
        if not shape_is_valid or math.prod(self.shape) != len(self.values):
            shape = list(self.shape[: MAX_TENSOR_DIMS + 1])
            raise InvalidRequest(
                f"`{self.name}` has {len(self.values)} values for the shape {shape}.", self.name
            )

    @classmethod
    def from_raw(cls, name: str, datatype: str, shape: tuple[int, ...], raw: bytes) -> "Tensor":
        """For an input."""
        try:
            values = (
                _unpack_strings(name, raw) if datatype == "BYTES" else _unpack_numbers(name, raw, datatype)
            )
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


def check_name(name: str, param: str) -> None:
    if len(name) > MAX_NAME_CHARACTERS:
        raise InvalidRequest(f"`{param}`: a name or id may have {MAX_NAME_CHARACTERS} characters.", param)


def check_value_count(name: str, count: int, are_strings: bool = False) -> None:
    """To be called before an input's values are read."""
    limit = MAX_PROMPT_TOKENS if name == "input_ids" and not are_strings else MAX_OPTION_VALUES
    if count > limit:
        raise InvalidRequest(f"`{name}` is over the limit of {limit} values.", name)


def flatten(name: str, data: Any) -> list[Any]:
    """An input's JSON data, which may be nested or flat."""
    values = data if isinstance(data, list) else [data]
    check_value_count(name, len(values))
    for _ in range(MAX_TENSOR_DIMS):
        num_lists = countOf(map(type, values), list)
        if not num_lists:
            return values
        if num_lists < len(values):
            # No tensor has this form, and it is slow to flatten.
            if len(values) > MAX_OPTION_VALUES:
                raise InvalidRequest(f"`{name}` has values beside lists of values.", name)
            values = [part if type(part) is list else [part] for part in values]
        check_value_count(name, sum(map(len, values)))
        values = list(chain.from_iterable(values))
    raise InvalidRequest(f"`{name}` is nested more than {MAX_TENSOR_DIMS} deep.", name)


def _unpack_numbers(name: str, raw: bytes, datatype: str) -> list[Any]:
    # An unknown datatype is read as bytes, and then refused by `Tensor`.
    code = _STRUCT_CODES.get(datatype, "B")
    count = len(raw) // struct.calcsize(f"<{code}")
    check_value_count(name, count)
    return list(struct.unpack(f"<{count}{code}", raw))


def _unpack_strings(name: str, raw: bytes) -> list[str]:
    strings: list[str] = []
    offset = 0
    while offset < len(raw) and len(strings) <= MAX_OPTION_VALUES:
        (length,) = _STRING_LENGTH.unpack_from(raw, offset)
        offset += _STRING_LENGTH.size
        (string,) = struct.unpack_from(f"{length}s", raw, offset)
        offset += length
        strings.append(string.decode())
    check_value_count(name, len(strings), are_strings=True)
    return strings
