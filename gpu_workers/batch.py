"""One step's model input as flat arrays: all that passes from the scheduler to a back end's forward pass."""

import struct
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from typing import NamedTuple

_SEALED = struct.Struct("=i16s")
SEALED_WORDS = _SEALED.size // 4


def _int32_array(*values: int) -> "array[int]":
    return array("i", values)


def pack_sealed(cached: Iterable[tuple[int, bytes]]) -> "array[int]":
    return array("i", b"".join([_SEALED.pack(*entry) for entry in cached]))


def unpack_sealed(packed: "array[int]") -> Iterator[tuple[int, bytes]]:
    return _SEALED.iter_unpack(packed)


class Chunk(NamedTuple):
    """Consecutive rows of a batch that belong to one sequence."""

    first_row: int
    num_rows: int
    first_position: int
    block_table_start: int


@dataclass
class Batch:
    """The CPU kernels read these fields by name."""

    # One for each row. Where steps overlap, -1 - i is a pending token: the last sampling's output i.
    input_ids: "array[int]" = field(default_factory=_int32_array)
    # Each chunk's first row, and then the number of rows.
    query_start_loc: "array[int]" = field(default_factory=lambda: _int32_array(0))
    # For each chunk: its first row's position, and where its blocks begin in `block_tables`.
    first_positions: "array[int]" = field(default_factory=_int32_array)
    block_table_starts: "array[int]" = field(default_factory=_int32_array)
    block_tables: "array[int]" = field(default_factory=_int32_array)
    # The rows whose logits are wanted.
    logits_indices: "array[int]" = field(default_factory=_int32_array)
    # Blocks to copy, in order, before the model runs.
    copy_sources: "array[int]" = field(default_factory=_int32_array)
    copy_targets: "array[int]" = field(default_factory=_int32_array)
    # With window blocks: one for each entry of `block_tables`. Those that no row can see mean nothing.
    window_tables: "array[int]" = field(default_factory=_int32_array)
    # With recurrent layers: each chunk's slot, whose state it continues, or clears at position 0.
    state_slots: "array[int]" = field(default_factory=_int32_array)
    # After each of these rows, the state is also saved to a slot that no chunk has.
    state_save_rows: "array[int]" = field(default_factory=_int32_array)
    state_save_slots: "array[int]" = field(default_factory=_int32_array)
    # Window blocks and states to copy, as with blocks. Sources and targets alternate.
    window_copies: "array[int]" = field(default_factory=_int32_array)
    state_copies: "array[int]" = field(default_factory=_int32_array)
    # Blocks, and window blocks or states, that are in the prefix cache and final once the model has run.
    # Each is followed by its hash.
    sealed_blocks: "array[int]" = field(default_factory=_int32_array)
    sealed_side_units: "array[int]" = field(default_factory=_int32_array)
    # Each chunk's adapter, by its handle or 0. Empty if no chunk has one.
    adapter_handles: "array[int]" = field(default_factory=_int32_array)

    def add_chunk(
        self, token_ids: Iterable[int], first_position: int, block_table: Iterable[int], num_logits: int
    ) -> None:
        """The chunk's last `num_logits` rows give logits."""
        self.input_ids.extend(token_ids)
        num_rows = len(self.input_ids)
        self.query_start_loc.append(num_rows)
        self.first_positions.append(first_position)
        self.block_table_starts.append(len(self.block_tables))
        self.block_tables.extend(block_table)
        self.logits_indices.extend(range(num_rows - num_logits, num_rows))

    def add_decoding_row(self, token_id: int, position: int, block_table: "array[int]") -> None:
        """A chunk of one row, which gives logits. Most are, and this takes half the time."""
        row = len(self.input_ids)
        self.input_ids.append(token_id)
        self.query_start_loc.append(row + 1)
        self.first_positions.append(position)
        self.block_table_starts.append(len(self.block_tables))
        self.block_tables += block_table
        self.logits_indices.append(row)

    def chunks(self) -> Iterator[Chunk]:
        for index, first_position in enumerate(self.first_positions):
            first_row, end_row = self.query_start_loc[index : index + 2]
            yield Chunk(first_row, end_row - first_row, first_position, self.block_table_starts[index])

    def blocks_to_copy(self) -> Iterator[tuple[int, int]]:
        return zip(self.copy_sources, self.copy_targets, strict=True)

    def window_blocks_to_copy(self) -> Iterator[tuple[int, int]]:
        return zip(self.window_copies[::2], self.window_copies[1::2], strict=True)

    def states_to_copy(self) -> Iterator[tuple[int, int]]:
        return zip(self.state_copies[::2], self.state_copies[1::2], strict=True)

    def to_bytes(self) -> bytes:
        """Each field's length, and then each field."""
        columns = vars(self).values()
        lengths = array("i", map(len, columns))
        return b"".join([lengths, *columns])

    @classmethod
    def from_bytes(cls, payload: bytes) -> "Batch":
        numbers = array("i", payload)
        start = num_fields = len(fields(cls))
        columns = []
        for length in numbers[:num_fields]:
            columns.append(numbers[start : start + length])
            start += length
        return cls(*columns)
