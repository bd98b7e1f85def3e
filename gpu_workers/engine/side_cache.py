"""What some models keep for a sequence beside its blocks: window blocks, or a recurrent state.

Each has a pool of its own. A sequence takes or reserves its part whenever it gets blocks, so that nothing has
to be pre-empted once a step's rows are being planned. What a step computes can be reused from the next on.
"""

from abc import ABC, abstractmethod

from gpu_workers.batch import Batch
from gpu_workers.engine.sequence import Sequence
from gpu_workers.kv_cache.block_pool import BlockPool

# A place to resume from is looked for in this many blocks, and before those only at its multiples.
RESUME_INTERVAL_BLOCKS = 32


class SideCache(ABC):
    """Its units are its pool's: window blocks, or slots."""

    # Whether a sequence may need more of it as it gets longer.
    grows: bool

    def __init__(self, capacity: int) -> None:
        self.pool = BlockPool(capacity)
        # What running sequences may take between them.
        self.num_usable = capacity

    def find_resume_point(self, sequence: Sequence, least: int, most: int) -> int:
        """The most blocks, within these bounds, after which the sequence could go on; or else `least`."""
        num_blocks = most
        while num_blocks > least and (missing := self._last_missing_block(sequence, num_blocks)) is not None:
            is_near = most - missing <= RESUME_INTERVAL_BLOCKS
            num_blocks = missing if is_near else missing - missing % RESUME_INTERVAL_BLOCKS
        return max(least, num_blocks)

    def can_resume(self, sequence: Sequence, num_blocks: int) -> bool:
        return self._last_missing_block(sequence, num_blocks) is None

    @abstractmethod
    def _last_missing_block(self, sequence: Sequence, num_blocks: int) -> int | None:
        """The index of the last block whose part it lacks for going on after `num_blocks`."""

    # Room

    @property
    @abstractmethod
    def num_free(self) -> int: ...

    @abstractmethod
    def num_needed(self, num_blocks: int) -> int:
        """By a sequence that starts with this many blocks."""

    @abstractmethod
    def num_held(self, sequence: Sequence) -> int:
        """Or reserved, by a running sequence."""

    @abstractmethod
    def num_freed_by(self, sequence: Sequence) -> int:
        """Those of them that are not shared."""

    @abstractmethod
    def max_draft_tokens(self, sequence: Sequence, end: int, num_running: int) -> int:
        """For a chunk that has been planned up to `end`."""

    # Changes. The sequence's block table has already changed.

    @abstractmethod
    def resume(self, sequence: Sequence) -> None:
        """Starts it, or moves it on, at `num_computed_tokens`, which is a resume point."""

    @abstractmethod
    def note_cached_prefix(self, sequence: Sequence, num_blocks: int) -> None:
        """The prefix cache has this many of its blocks, but that is no resume point."""

    @abstractmethod
    def extend(self, sequence: Sequence) -> None: ...

    @abstractmethod
    def fork(self, parent: Sequence, child: Sequence) -> None: ...

    @abstractmethod
    def free(self, sequence: Sequence) -> None: ...

    # One step, in this order

    @abstractmethod
    def begin_step(self) -> None: ...

    @abstractmethod
    def plan_chunk(self, sequence: Sequence, start: int, end: int) -> None: ...

    @abstractmethod
    def plan_draft_tokens(self, sequence: Sequence, start: int, end: int) -> None: ...

    @abstractmethod
    def add_to_batch(self, batch: Batch, sequences: list[Sequence]) -> None:
        """`sequences` are those of the batch's chunks."""

    @abstractmethod
    def accept_draft_tokens(self, sequence: Sequence) -> None:
        """Goes back to `num_computed_tokens`."""
