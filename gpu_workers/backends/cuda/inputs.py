"""A batch as the kernels read it: one buffer, copied in one piece, in which nothing ever moves."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy
import torch

from gpu_workers.backends.cuda.attention_plan import (
    MAX_PIECES,
    AttentionKind,
    ChunkColumns,
    Integers,
    PlanLimits,
    expand,
    plan_attention,
)
from gpu_workers.backends.cuda.kernels.attention import FOLD_FIELDS, ITEM_FIELDS
from gpu_workers.backends.cuda.kernels.lora import TILE_FIELDS, TILE_ROWS, LoraTiles
from gpu_workers.backends.cuda.kernels.recurrent import Chunks
from gpu_workers.backends.cuda.tilings import Gpu
from gpu_workers.backends.cuda.transfers import host_buffer
from gpu_workers.backends.interface import BatchLimits
from gpu_workers.batch import Batch
from gpu_workers.kv_cache.spec import BLOCK_SIZE, blocks_for

# In words. Triton compiles a kernel again for an address that is not aligned to 16 bytes.
_ALIGNMENT = 4


class RowSet(NamedTuple):
    """All rows of a step, or those that give logits."""

    count: Any
    has_adapter: Any
    lora_tiles: LoraTiles


class AttentionInputs(NamedTuple):
    slot_mapping: Any
    num_items: Any
    items: Any
    num_folds: Any
    folds: Any


class StepInputs(NamedTuple):
    """Its members are the device's tensors, or the same parts of a host buffer."""

    input_ids: Any
    positions: Any
    logits_indices: Any
    all_rows: RowSet
    logits_rows: RowSet
    chunks: Chunks
    attention: dict[AttentionKind, AttentionInputs]
    # And after them, the window tables.
    block_tables: Any


class InputBuffer:
    def __init__(
        self, limits: BatchLimits, attention_kinds: Sequence[AttentionKind], gpu: Gpu, device: torch.device
    ) -> None:
        self._limits = limits
        self._plan_limits = {kind: PlanLimits.of(gpu, kind) for kind in attention_kinds}
        self._device = device
        # A step has no more sequences than rows of logits.
        self._max_table_words = 2 * limits.max_num_logits * blocks_for(limits.max_model_len)
        self._tables_start: int = self._lay_out(lambda place: place).block_tables.start
        self._buffer = torch.zeros(
            self._tables_start + self._max_table_words, dtype=torch.int32, device=device
        )
        self.on_device = self._lay_out(self._buffer.__getitem__)

    def fill(self, batch: Batch, adapter_addresses: Sequence[int] = ()) -> None:
        """With adapters, each chunk has the address of its own, or 0."""
        num_table_words = len(batch.block_tables)
        host = host_buffer(self._tables_start + num_table_words + len(batch.window_tables), self._device)
        inputs = self._lay_out(host.numpy().__getitem__)
        query_start_loc = numpy.asarray(batch.query_start_loc)
        chunks = ChunkColumns(
            first_rows=query_start_loc[:-1],
            num_rows=query_start_loc[1:] - query_start_loc[:-1],
            first_positions=numpy.asarray(batch.first_positions),
            block_table_starts=numpy.asarray(batch.block_table_starts),
        )
        chunk_of_row, offsets = expand(chunks.num_rows)
        positions = chunks.first_positions[chunk_of_row] + offsets
        logits_indices = numpy.asarray(batch.logits_indices)
        _put(inputs.input_ids, batch.input_ids, inputs.all_rows.count)
        _put(inputs.positions, positions)
        _put(inputs.logits_indices, logits_indices, inputs.logits_rows.count)
        _put(inputs.block_tables, batch.block_tables)
        _put(inputs.block_tables[num_table_words:], batch.window_tables)

        for kind, attention in inputs.attention.items():
            table_starts = chunks.block_table_starts + kind.in_window_blocks * num_table_words
            blocks = inputs.block_tables[table_starts[chunk_of_row] + positions // BLOCK_SIZE]
            _put(attention.slot_mapping, blocks * BLOCK_SIZE + positions % BLOCK_SIZE)
            items, folds = plan_attention(
                chunks._replace(block_table_starts=table_starts), self._plan_limits[kind], kind.sliding_window
            )
            _put(attention.items.reshape(-1, len(ITEM_FIELDS)), items, attention.num_items)
            _put(attention.folds.reshape(-1, len(FOLD_FIELDS)), folds, attention.num_folds)
        _put_states(inputs.chunks, batch)
        if adapter_addresses:
            row_addresses = numpy.asarray(adapter_addresses, dtype=numpy.int64)[chunk_of_row]
            _put_adapters(inputs.all_rows, row_addresses)
            _put_adapters(inputs.logits_rows, row_addresses[logits_indices])
        else:
            inputs.all_rows.lora_tiles.count[0] = inputs.logits_rows.lora_tiles.count[0] = 0
        self._buffer[: len(host)].copy_(host, non_blocking=True)

    def _lay_out(self, view: Callable[[slice], Any]) -> StepInputs:
        end, max_rows, max_chunks = 0, self._limits.max_num_tokens, self._limits.max_num_logits

        def take(num_words: int) -> Any:
            nonlocal end
            start, end = end, end + num_words + -num_words % _ALIGNMENT
            return view(slice(start, start + num_words))

        def row_set(num_rows: int) -> RowSet:
            tiles = take(2 * len(TILE_FIELDS) * (max_chunks + num_rows // TILE_ROWS))
            return RowSet(take(1), take(num_rows), LoraTiles(take(1), tiles, take(num_rows)))

        def attention() -> AttentionInputs:
            items, folds = (
                take(len(ITEM_FIELDS) * (max_rows + MAX_PIECES)),
                take(len(FOLD_FIELDS) * max_rows),
            )
            return AttentionInputs(take(max_rows), take(1), items, take(1), folds)

        return StepInputs(
            input_ids=take(max_rows),
            positions=take(max_rows),
            logits_indices=take(max_chunks),
            all_rows=row_set(max_rows),
            logits_rows=row_set(max_chunks),
            chunks=Chunks(take(1), take(max_chunks + 1), take(max_chunks), take(max_chunks), take(max_rows)),
            attention={kind: attention() for kind in self._plan_limits},
            block_tables=take(self._max_table_words),
        )


def _put(place: Integers, values: Any, count: Integers | None = None) -> None:
    place[: len(values)] = values
    if count is not None:
        count[0] = len(values)


def _put_states(chunks: Chunks, batch: Batch) -> None:
    _put(chunks.state_slots, batch.state_slots, chunks.count)
    if batch.state_slots:
        _put(chunks.query_start_loc, batch.query_start_loc)
        _put(chunks.first_positions, batch.first_positions)
        chunks.save_slots[: len(batch.input_ids)] = -1
        chunks.save_slots[numpy.asarray(batch.state_save_rows)] = batch.state_save_slots


def _put_adapters(rows: RowSet, addresses: Integers) -> None:
    """`addresses` has each row's adapter's, or 0."""
    _put(rows.has_adapter, addresses != 0)
    sorted_rows = numpy.argsort(addresses, kind="stable")[numpy.count_nonzero(addresses == 0) :]
    _put(rows.lora_tiles.sorted_rows, sorted_rows)
    adapters, first_places, counts = numpy.unique(
        addresses[sorted_rows], return_index=True, return_counts=True
    )
    which, tile_in_adapter = expand(-(-counts // TILE_ROWS))
    offsets = tile_in_adapter * TILE_ROWS
    tiles = adapters[which], first_places[which] + offsets, numpy.minimum(TILE_ROWS, counts[which] - offsets)
    place = rows.lora_tiles.tiles.view(numpy.int64).reshape(-1, len(TILE_FIELDS))
    _put(place, numpy.stack(tiles, axis=1), rows.lora_tiles.count)
