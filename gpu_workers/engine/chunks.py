"""What the scheduler gives for one step."""

from collections import abc
from typing import NamedTuple

from gpu_workers.engine.sequence import Sequence
from gpu_workers.engine.side_cache import SideCache


class ScheduledChunk(NamedTuple):
    """Positions `start` to `end` of a sequence. The last `num_logits` give logits, as each draft does."""

    sequence: Sequence
    start: int
    end: int
    num_logits: int
    draft_tokens: tuple[int, ...] = ()


class SchedulerOutput(NamedTuple):
    chunks: list[ScheduledChunk]
    # Source and target of each block to copy, in order, before the model runs.
    blocks_to_copy: list[tuple[int, int]]
    side_cache: SideCache | None = None
    # Those that have joined the prefix cache since the last step that ran.
    sealed_blocks: abc.Sequence[tuple[int, bytes]] = ()
    sealed_side_units: abc.Sequence[tuple[int, bytes]] = ()
