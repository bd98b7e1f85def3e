"""Tensors as flat lists, and their raw form: little-endian, with a length before each string."""

import math
import struct
from dataclasses import dataclass
from typing import Any

from tokenline.errors import InvalidRequest

_CODES = {"BOOL": "?", "FP16": "e", "FP32": "f", "FP64": "d"} | {
    f"{sign}INT{8 * struct.calcsize('<' + code)}": code.upper() if sign else code
    for code in "bhiq"
    for sign in ("", "U")
}
_MOST_AXES = 8


@dataclass(frozen=True)
class Tensor:
    name: str
    datatype: str
    shape: tuple[int, ...]
    # Row-major. BYTES are held as text.
    values: list[Any]

    def __post_init__(self) -> None:
        if self.datatype != "BYTES" and self.datatype not in _CODES:
            raise InvalidRequest(
                f"`{self.name}` has the unsupported datatype {self.datatype[:20]}.", self.name
            )
        if (
            len(self.shape) > _MOST_AXES
            or min(self.shape, default=0) < 0
            or math.prod(self.shape) != len(self.values)
        ):
            shape = list(self.shape[: _MOST_AXES + 1])
            raise InvalidRequest(
                f"`{self.name}` has {len(self.values)} values for the shape {shape}.", self.name
            )

    @classmethod
    def from_raw(cls, name: str, datatype: str, shape: tuple[int, ...], raw: bytes) -> "Tensor":
        try:
            values = _strings(raw) if datatype == "BYTES" else _numbers(raw, _CODES.get(datatype, "B"))
        except (struct.error, UnicodeDecodeError) as error:
            raise InvalidRequest(
                f"The bytes of `{name}` are not {datatype[:20]} values: {error}.", name
            ) from None
        return cls(name, datatype, shape, values)

    def raw(self) -> bytes:
        if self.datatype == "BYTES":
            return b"".join(struct.pack("<I", len(text)) + text for text in map(str.encode, self.values))
        return struct.pack(f"<{len(self.values)}{_CODES[self.datatype]}", *self.values)


def _numbers(raw: bytes, code: str) -> list[Any]:
    return list(struct.unpack(f"<{len(raw) // struct.calcsize('<' + code)}{code}", raw))


def _strings(raw: bytes) -> list[str]:
    strings, offset = [], 0
    while offset < len(raw):
        (length,) = struct.unpack_from("<I", raw, offset)
        strings.append(struct.unpack_from(f"{length}s", raw, offset + 4)[0].decode())
        offset += 4 + length
    return strings


def flatten(data: Any) -> list[Any]:
    """JSON data may be nested or flat."""
    return [value for part in data for value in flatten(part)] if isinstance(data, list) else [data]
