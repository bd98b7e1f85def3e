"""What is moved before a step runs: pending tokens, and the cache's blocks and states."""

import triton
import triton.language as tl

COPY_TILE = 1024
_TILE = tl.constexpr(COPY_TILE)


@triton.jit
def fill_pending_tokens(input_ids: tl.tensor, sampled_tokens: tl.tensor, num_rows: tl.tensor) -> None:
    """A row whose sampling failed gets token 0. Its request has ended by the time that is sampled."""
    rows = tl.program_id(0) * _TILE + tl.arange(0, _TILE)
    tokens = tl.load(input_ids + rows, rows < tl.load(num_rows), 0)
    sampled = tl.load(sampled_tokens - 1 - tokens, tokens < 0, 0)
    tl.store(input_ids + rows, tl.maximum(sampled, 0), tokens < 0)


@triton.jit(do_not_specialize=["num_copies"])
def copy_units(pool: tl.tensor, parts: tl.tensor, copies: tl.tensor, num_copies: tl.tensor) -> None:
    """Blocks or states, in every layer. `parts` has each part's start and the size of its units."""
    start, unit_size = tl.load(parts + 2 * tl.program_id(1)), tl.load(parts + 2 * tl.program_id(1) + 1)
    offsets = tl.program_id(0) * _TILE + tl.arange(0, _TILE)
    for index in range(num_copies):
        source, target = tl.load(copies + 2 * index), tl.load(copies + 2 * index + 1)
        values = tl.load(pool + start + source * unit_size + offsets, offsets < unit_size)
        tl.store(pool + start + target * unit_size + offsets, values, offsets < unit_size)
        # A copy may read what the one before it wrote.
        tl.debug_barrier()
