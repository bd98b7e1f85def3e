"""The metadata under a GGUF file's architecture. It remembers what has been read, so none is passed over."""

import math
import struct
from typing import Any

from tokenline.errors import StartupError
from tokenline.runtime.gguf.header import GgufHeader


class Hyperparameters:
    """Keys are given without the architecture's name. One with no default is required."""

    def __init__(self, header: GgufHeader, architecture: str) -> None:
        self.header = header
        self._prefix = f"{architecture}."
        self._values = {
            key.removeprefix(self._prefix): value
            for key, value in header.metadata.items()
            if key.startswith(self._prefix)
        }
        self._keys_read: set[str] = set()
        self._num_blocks = self.size("block_count")
        # The layers that predict several tokens come last, and are not used.
        self.num_layers = self._num_blocks - self.count("nextn_predict_layers", 0)
        if self.num_layers <= 0 or self._num_blocks > len(header.tensors):
            raise self.invalid("block_count", "does not fit the file's tensors")

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, default: Any = None) -> Any:
        self._keys_read.add(key)
        if default is None and key not in self._values:
            raise StartupError(f"The GGUF file {self.header.paths[0]} lacks `{self._prefix}{key}`.")
        return self._values.get(key, default)

    def count(self, key: str, default: int | None = None) -> int:
        """An array with the same value for every layer counts as that value."""
        value = self.get(key, default)
        if isinstance(value, list):
            return self.one_value(key, self.by_layer(key))
        return self._checked_count(key, value)

    def size(self, key: str, default: int | None = None) -> int:
        if not (value := self.count(key, default)):
            raise self.invalid(key, "must not be 0")
        return value

    def by_layer(self, key: str, default: int | None = None) -> list[int]:
        values = self.get(key, default)
        if not isinstance(values, list):
            values = [values] * self.num_layers
        if len(values) not in (self.num_layers, self._num_blocks):
            raise self.invalid(key, f"has {len(values)} entries, not one for each layer")
        return [self._checked_count(key, value) for value in values[: self.num_layers]]

    def one_value(self, key: str, values: list[int]) -> int:
        """Of layers that the family needs to be alike."""
        if len(set(values)) != 1:
            raise self.unsupported(key)
        return values[0]

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not isinstance(value, int | float) or not math.isfinite(value) or value < 0:
            raise self.invalid(key, "must be a number that is not negative")
        return shortest_decimal(value)

    def require(self, key: str, *supported: Any) -> None:
        """For what the family cannot vary. The first value is the default."""
        if self.get(key, supported[0]) not in supported:
            raise self.unsupported(key)

    def require_unless_read(self, key: str, *supported: Any) -> None:
        if key not in self._keys_read:
            self.require(key, *supported)

    def ignore(self, *keys: str) -> None:
        """For keys that are known to change no result."""
        self._keys_read.update(keys)

    def check_all_read(self) -> None:
        if unread := self._values.keys() - self._keys_read:
            raise self.unsupported(min(unread))

    def has_tensor(self, name: str) -> bool:
        return name in self.header.tensors

    def num_rows(self, tensor_name: str) -> int:
        tensor = self.header.tensors.get(tensor_name)
        if tensor is None or len(tensor.shape) != 2:
            raise StartupError(f"The GGUF file {self.header.paths[0]} has no matrix {tensor_name}.")
        return tensor.shape[0]

    def unsupported(self, key: str) -> StartupError:
        return self.invalid(key, f"is {self._values.get(key)!r:.80}, which is not supported")

    def invalid(self, key: str, problem: str) -> StartupError:
        return StartupError(f"`{self._prefix}{key}` in the GGUF file {self.header.paths[0]} {problem}.")

    def _checked_count(self, key: str, value: object) -> int:
        if not isinstance(value, int) or value < 0:
            raise self.invalid(key, "must be an integer that is not negative")
        return int(value)


def shortest_decimal(value: float) -> float:
    """The number that was written as this float32: 1e-05 for 9.999999747378752e-06."""
    for num_digits in range(1, 10):
        candidate = float(f"{value:.{num_digits}g}")
        if abs(candidate) < 3e38 and struct.unpack("f", struct.pack("f", candidate))[0] == value:
            return candidate
    return float(value)
