"""An adapter as bytes that depend on nothing but what it computes. Their hash is its id.

Stored requests name adapters by id, so this form must never change. It is the length of a JSON list of the
modules, that list, and then each module's A and B. Every part starts on a multiple of 64 bytes.
"""

import hashlib
import json
import struct
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch

from gpu_workers.layers.lora import LoraModule, LoraWeights

_HEADER_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 64
ID_DIGITS = 32


@dataclass(frozen=True, eq=False)
class AdapterContent:
    data: torch.Tensor

    @classmethod
    def of(cls, weights: LoraWeights) -> Self:
        modules = sorted(weights.items())
        entries = [
            [name, module.is_embedding, module.scale.hex(), _describe(module.a), _describe(module.b)]
            for name, module in modules
        ]
        header = json.dumps(entries, separators=(",", ":")).encode()
        parts = [torch.frombuffer(bytearray(_HEADER_LENGTH.pack(len(header)) + header), dtype=torch.uint8)]
        parts += [
            half.flatten().contiguous().view(torch.uint8) for _, one in modules for half in (one.a, one.b)
        ]
        padding = torch.zeros(_ALIGNMENT, dtype=torch.uint8)
        return cls(
            torch.cat([piece for part in parts for piece in (part, padding[: -len(part) % _ALIGNMENT])])
        )

    @cached_property
    def id(self) -> str:
        return hashlib.sha256(self.data.numpy().data).hexdigest()[:ID_DIGITS]

    def weights(self) -> LoraWeights:
        """Views of the data."""
        view = self.data.numpy().data
        end = _HEADER_LENGTH.size + _HEADER_LENGTH.unpack_from(view)[0]
        modules = {}
        for name, is_embedding, scale, *described in json.loads(bytes(view[_HEADER_LENGTH.size : end])):
            halves = []
            for dtype_name, num_rows, num_columns in described:
                dtype, start = getattr(torch, dtype_name), end + -end % _ALIGNMENT
                end = start + num_rows * num_columns * dtype.itemsize
                halves.append(self.data[start:end].view(dtype).view(num_rows, num_columns))
            modules[name] = LoraModule(halves[0], halves[1], float.fromhex(scale), is_embedding)
        return modules


def _describe(tensor: torch.Tensor) -> list[str | int]:
    return [str(tensor.dtype).removeprefix("torch."), *tensor.shape]
