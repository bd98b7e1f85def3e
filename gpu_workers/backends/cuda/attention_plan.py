"""Divides a step's attention into items for kernels/attention.py. No choice here changes a bit."""

from typing import NamedTuple

import numpy
from numpy.typing import NDArray

from gpu_workers.backends.cuda.kernels.attention import SEGMENT_SIZE
from gpu_workers.backends.cuda.tilings import Gpu, attention_programs_per_item, queries_per_tile

Integers = NDArray[numpy.integer]

# Items of one segment that a step has room for. They let one row spread two million positions.
MAX_PIECES = 4096
_PARTIAL_BYTES_PER_MULTIPROCESSOR = 2 << 20
_MIN_SPLIT_CHUNK_ROWS = 128


class AttentionKind(NamedTuple):
    """Layers that are alike in this share a step's attention plan."""

    num_kv_heads: int
    queries_per_kv: int
    head_dim: int
    sliding_window: int
    in_window_blocks: bool


class PlanLimits(NamedTuple):
    # The rows that one item has.
    span_rows: int
    # A longer chunk has items enough to fill the device.
    max_split_chunk_rows: int
    # Results of one row and segment that a step has room for.
    max_partials: int

    @classmethod
    def of(cls, gpu: Gpu, kind: AttentionKind) -> "PlanLimits":
        span_rows = queries_per_tile(kind.queries_per_kv) // kind.queries_per_kv
        programs_per_item = attention_programs_per_item(kind.num_kv_heads, kind.head_dim)
        rows_to_fill = span_rows * gpu.num_programs_to_fill(programs_per_item, per_multiprocessor=1)
        partial_bytes = 4 * kind.num_kv_heads * kind.queries_per_kv * kind.head_dim
        max_partials = _PARTIAL_BYTES_PER_MULTIPROCESSOR * gpu.num_multiprocessors // partial_bytes
        return cls(span_rows, max(_MIN_SPLIT_CHUNK_ROWS, rows_to_fill), max(MAX_PIECES, max_partials))


class ChunkColumns(NamedTuple):
    first_rows: Integers
    num_rows: Integers
    first_positions: Integers
    block_table_starts: Integers


def plan_attention(
    chunks: ChunkColumns, limits: PlanLimits, sliding_window: int
) -> tuple[Integers, Integers]:
    """Rows of ITEM_FIELDS, longest first, and of FOLD_FIELDS. A span is the rows that one item has."""
    span_rows, max_split_chunk_rows, max_partials = limits
    chunk_of_span, span_in_chunk = expand(-(-chunks.num_rows // span_rows))
    offsets, chunk_rows = span_in_chunk * span_rows, chunks.num_rows[chunk_of_span]
    first_rows = chunks.first_rows[chunk_of_span] + offsets
    num_rows = numpy.minimum(span_rows, chunk_rows - offsets)
    first_positions = chunks.first_positions[chunk_of_span] + offsets
    first_keys = numpy.maximum(0, first_positions + 1 - sliding_window) if sliding_window else 0 * offsets
    first_segments = first_keys // SEGMENT_SIZE
    end_segments = (first_positions + num_rows - 1) // SEGMENT_SIZE + 1
    num_segments = end_segments - first_segments

    # The longest contexts are split first, for as long as their partials fit.
    order = (first_keys - first_positions).argsort()
    may_split = ((num_segments > 1) & (chunk_rows <= max_split_chunk_rows))[order]
    num_partials = (num_segments * num_rows)[order]
    may_split &= num_partials <= max_partials
    partials_end = (num_partials * may_split).cumsum()
    pieces_end = (num_segments[order] * may_split).cumsum()
    is_split = may_split & (partials_end <= max_partials) & (pieces_end <= MAX_PIECES)
    split, first_partials = order[is_split], (partials_end - num_partials)[is_split]

    table_starts = chunks.block_table_starts[chunk_of_span]
    spans = numpy.array(
        [first_rows, num_rows, first_positions, table_starts, first_segments, end_segments, offsets]
    )
    spans[6] = -1
    which, segments = expand(num_segments[split])
    pieces = spans.take(split[which], axis=1)
    pieces[4] += segments
    pieces[5] = pieces[4] + 1
    pieces[6] = first_partials[which] + segments * pieces[1]
    items = numpy.concatenate([spans.take(order[~is_split], axis=1), pieces], axis=1)

    which, row_offsets = expand(num_rows[split])
    span = split[which]
    folds = [
        first_rows[span] + row_offsets,
        first_partials[which] + row_offsets,
        num_rows[span],
        num_segments[span],
    ]
    return items.T, numpy.array(folds).T


def expand(counts: Integers) -> tuple[Integers, Integers]:
    """For runs of these lengths, each entry's run and its place in that."""
    runs = numpy.arange(len(counts)).repeat(counts)
    return runs, numpy.arange(len(runs)) - (counts.cumsum() - counts)[runs]
