"""A response's tensors. Repeated prompts and padding can make them huge, so they are made piece by piece."""

import math
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from gateway.api.kserve.sequence_output import SequenceOutput
from gateway.http.long_json import LongValue, json_bytes

# The most numbers or characters in a piece.
PIECE_LENGTH = 2048

_STRUCT_CODES = {"INT32": "i", "UINT32": "I", "FP32": "f"}
_BYTES_PER_NUMBER = 4
_STRING_LENGTH = struct.Struct("<I")


def in_pieces(values: Sequence[Any]) -> Iterator[Any]:
    for start in range(0, len(values), PIECE_LENGTH):
        yield values[start : start + PIECE_LENGTH]


class OutputTensor(LongValue):
    """Its JSON is a flat list. Its raw form is little-endian, with a length before each string."""

    name: str
    datatype: str
    shape: tuple[int, ...]
    raw_size: int

    def raw_chunks(self) -> Iterator[bytes]:
        raise NotImplementedError

    def json_values(self) -> list[Any] | LongValue:
        """A list if that is short, as it always is for a single value."""
        raise NotImplementedError


class NumberTensor(OutputTensor):
    def __init__(
        self,
        name: str,
        datatype: str,
        shape: tuple[int, ...],
        make_pieces: Callable[[], Iterable[Sequence[float]]],
    ) -> None:
        self.name = name
        self.datatype = datatype
        self.shape = shape
        self.raw_size = _BYTES_PER_NUMBER * math.prod(shape)
        self._make_pieces = make_pieces

    def raw_chunks(self) -> Iterator[bytes]:
        code = _STRUCT_CODES[self.datatype]
        for piece in self._make_pieces():
            yield struct.pack(f"<{len(piece)}{code}", *piece)

    def json_values(self) -> list[Any] | LongValue:
        if self.raw_size > _BYTES_PER_NUMBER * PIECE_LENGTH:
            return self
        return list(chain.from_iterable(self._make_pieces()))

    def json_chunks(self) -> Iterator[bytes]:
        yield b"["
        separator = b""
        for piece in self._make_pieces():
            if piece:
                yield separator + json_bytes(list(piece))[1:-1]
                separator = b","
        yield b"]"


class _Text(LongValue):
    def __init__(self, prompt: str, sequence: SequenceOutput) -> None:
        self._prompt = prompt
        self._sequence = sequence

    def pieces(self) -> Iterator[str]:
        return chain(in_pieces(self._prompt), self._sequence.text_pieces())

    def json_chunks(self) -> Iterator[bytes]:
        yield b'"'
        for piece in self.pieces():
            yield json_bytes(piece)[1:-1]
        yield b'"'


class TextTensor(OutputTensor):
    """Each value is a row's prompt, which may be empty, and then the text of one of its sequences."""

    datatype = "BYTES"

    def __init__(
        self, name: str, shape: tuple[int, ...], rows: list[tuple[str, list[SequenceOutput]]]
    ) -> None:
        self.name = name
        self.shape = shape
        self.raw_size = 0
        self._rows = []
        for prompt, sequences in rows:
            prompt_size = len(prompt.encode())
            self._rows.append((prompt, prompt_size, sequences))
            for sequence in sequences:
                self.raw_size += _STRING_LENGTH.size + prompt_size + sequence.text_size

    def raw_chunks(self) -> Iterator[bytes]:
        for prompt, prompt_size, sequences in self._rows:
            for sequence in sequences:
                yield _STRING_LENGTH.pack(prompt_size + sequence.text_size)
                for piece in in_pieces(prompt):
                    yield piece.encode()
                for piece in sequence.text_pieces():
                    yield piece.encode()

    def json_values(self) -> list[Any] | LongValue:
        if self.raw_size <= PIECE_LENGTH:
            return [
                prompt + "".join(sequence.text_pieces())
                for prompt, _, sequences in self._rows
                for sequence in sequences
            ]
        return list(self._texts()) if math.prod(self.shape) == 1 else self

    def json_chunks(self) -> Iterator[bytes]:
        yield b"["
        for index, text in enumerate(self._texts()):
            if index:
                yield b","
            yield from text.json_chunks()
        yield b"]"

    def _texts(self) -> Iterator[_Text]:
        for prompt, _, sequences in self._rows:
            for sequence in sequences:
                yield _Text(prompt, sequence)


class PackedTensor(NamedTuple):
    """With all of its raw form."""

    name: str
    datatype: str
    shape: tuple[int, ...]
    data: bytes

    def raw(self) -> bytes:
        return self.data


class InferOutput(NamedTuple):
    """One response, before it is written for a transport."""

    tensors: list[OutputTensor]
    final: bool
    warnings: list[str]
