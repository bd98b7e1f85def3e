"""Divides a step's attention into items for kernels/attention.py. No choice here changes a bit."""

from typing import NamedTuple

import numpy
from numpy.typing import NDArray

from gpu_workers.backends.cuda.kernels.attention import SEGMENT_SIZE

Integers = NDArray[numpy.integer]

# Results of one row and segment that a step has room for. They let one row spread two million positions.
MAX_PARTIALS = 4096
# A longer chunk has items enough to fill the device.
_MAX_SPLIT_CHUNK_ROWS = 128


class ChunkColumns(NamedTuple):
    first_rows: Integers
    num_rows: Integers
    first_positions: Integers
    block_table_starts: Integers


def plan_attention(chunks: ChunkColumns, span_rows: int, sliding_window: int) -> tuple[Integers, Integers]:
    """Rows of ITEM_FIELDS, longest first, and of FOLD_FIELDS. A span is the rows that one item has."""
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
    may_split = ((num_segments > 1) & (chunk_rows <= _MAX_SPLIT_CHUNK_ROWS))[order]
    num_partials = (num_segments * num_rows)[order]
    may_split &= num_partials <= MAX_PARTIALS
    partials_end = (num_partials * may_split).cumsum()
    is_split = may_split & (partials_end <= MAX_PARTIALS)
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
