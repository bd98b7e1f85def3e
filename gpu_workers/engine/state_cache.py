"""The slots that hold recurrent states: one for each running sequence, and snapshots in the rest.

A state cannot be wound back, so a prefix can be reused only up to a snapshot. One is taken where the prompt
ends, where the prompt leaves a prefix that others had, and every RESUME_INTERVAL_BLOCKS.
"""

from array import array

from gpu_workers.batch import Batch
from gpu_workers.engine.config import SchedulerConfig
from gpu_workers.engine.sequence import Sequence
from gpu_workers.engine.side_cache import RESUME_INTERVAL_BLOCKS, SideCache
from gpu_workers.kv_cache.spec import BLOCK_SIZE

# Running sequences leave this part of the slots to snapshots, or a busy worker would have no prefix cache.
_SNAPSHOT_SHARE = 1 / 8


class StateCache(SideCache):
    grows = False

    def __init__(self, config: SchedulerConfig) -> None:
        super().__init__(min(config.num_state_slots, config.num_blocks))
        self._num_kept_for_snapshots = int(self.pool.num_blocks * _SNAPSHOT_SHARE)
        self.num_usable -= self._num_kept_for_snapshots
        self._slots: dict[Sequence, int] = {}
        # The number of blocks that the prefix cache had of a sequence, where it had no snapshot.
        self._branch_points: dict[Sequence, int] = {}
        self._copies = array("i")
        # In this step: the slot that a sequence's state is saved to, by its number of tokens at that point.
        self._saves: dict[Sequence, dict[int, int]] = {}
        # Those of the slots that are snapshots, by the hash of their last block.
        self._snapshots: dict[bytes, int] = {}
        # And those that end with a pending token, so that their hash has to wait.
        self._unhashed_snapshots: list[tuple[Sequence, int, int]] = []

    def _last_missing_block(self, sequence: Sequence, num_blocks: int) -> int | None:
        has_snapshot = self.pool.get_cached_block(sequence.block_hash(num_blocks - 1)) is not None
        return None if has_snapshot else num_blocks - 1

    @property
    def num_free(self) -> int:
        return min(self.pool.num_free_blocks, self.num_usable - len(self._slots))

    def num_needed(self, num_blocks: int) -> int:
        return 1

    def num_held(self, sequence: Sequence) -> int:
        return 1

    def num_freed_by(self, sequence: Sequence) -> int:
        return 1

    def max_draft_tokens(self, sequence: Sequence, end: int, num_running: int) -> int:
        """Each needs a slot for the state to go back to, and a row's state is saved only once."""
        return 0 if end in self._saves.get(sequence, ()) else self._num_plentiful

    def resume(self, sequence: Sequence) -> None:
        num_blocks = sequence.num_computed_tokens // BLOCK_SIZE
        snapshot = self.pool.get_cached_block(sequence.block_hash(num_blocks - 1)) if num_blocks else None
        if snapshot is not None:
            # It is now the last to be evicted. If the next line evicts it even so, the copy is to itself.
            self.pool.add_references([snapshot])
            self.pool.free([snapshot])
        if sequence not in self._slots:
            self._slots[sequence] = self.pool.allocate()
        if snapshot is not None:
            self._copies.extend((snapshot, self._slots[sequence]))

    def note_cached_prefix(self, sequence: Sequence, num_blocks: int) -> None:
        self._branch_points[sequence] = num_blocks

    def extend(self, sequence: Sequence) -> None:
        """A state does not grow."""

    def fork(self, parent: Sequence, child: Sequence) -> None:
        self._slots[child] = self.pool.allocate()
        self._copies.extend((self._slots[parent], self._slots[child]))

    def free(self, sequence: Sequence) -> None:
        self.pool.free([self._slots.pop(sequence)])
        self._branch_points.pop(sequence, None)

    def begin_step(self) -> None:
        for sequence, num_blocks, slot in self._unhashed_snapshots:
            # Unless it ended with that token.
            if num_blocks <= sequence.num_hashable_blocks:
                self._snapshots[sequence.block_hash(num_blocks - 1)] = slot
        self._unhashed_snapshots.clear()
        for block_hash, slot in self._snapshots.items():
            self.pool.cache_block(slot, block_hash)
        for saves in self._saves.values():
            self.pool.free(saves.values())
        self._snapshots.clear()
        self._saves.clear()

    def plan_chunk(self, sequence: Sequence, start: int, end: int) -> None:
        # The block with the prompt's last token is computed again by each sequence, for its logits.
        prompt_end = (sequence.num_prompt_tokens - 1) // BLOCK_SIZE
        # From the last, which is worth the most if slots run out.
        for num_blocks in range(end // BLOCK_SIZE, start // BLOCK_SIZE, -1):
            is_regular = num_blocks % RESUME_INTERVAL_BLOCKS == 0 and self._num_plentiful > 0
            if is_regular or num_blocks in (prompt_end, self._branch_points.get(sequence)):
                self._plan_snapshot(sequence, num_blocks)

    def plan_draft_tokens(self, sequence: Sequence, start: int, end: int) -> None:
        saves = self._saves.setdefault(sequence, {})
        for num_tokens in range(start, end):
            saves[num_tokens] = self.pool.allocate()

    def add_to_batch(self, batch: Batch, sequences: list[Sequence]) -> None:
        batch.state_slots.extend(map(self._slots.__getitem__, sequences))
        batch.state_copies, self._copies = self._copies, array("i")
        if not self._saves:
            return
        for sequence, chunk in zip(sequences, batch.chunks(), strict=True):
            for num_tokens, slot in self._saves.get(sequence, {}).items():
                batch.state_save_rows.append(chunk.first_row + num_tokens - 1 - chunk.first_position)
                batch.state_save_slots.append(slot)

    def accept_draft_tokens(self, sequence: Sequence) -> None:
        saves, num_tokens = self._saves[sequence], sequence.num_computed_tokens
        # If all were accepted, its own slot has the right state.
        if num_tokens in saves:
            self._slots[sequence], saves[num_tokens] = saves[num_tokens], self._slots[sequence]

    @property
    def _num_plentiful(self) -> int:
        """Slots that can be taken while the most recently used snapshots stay."""
        return max(0, self.pool.num_free_blocks - self._num_kept_for_snapshots)

    def _plan_snapshot(self, sequence: Sequence, num_blocks: int) -> None:
        # One step's snapshots replace at most half of the others.
        if len(self._snapshots) + len(self._unhashed_snapshots) >= self.pool.num_free_blocks:
            return
        if num_blocks > sequence.num_hashable_blocks:
            slot = self.pool.allocate()
            self._unhashed_snapshots.append((sequence, num_blocks, slot))
        else:
            block_hash = sequence.block_hash(num_blocks - 1)
            if block_hash in self._snapshots or self.pool.get_cached_block(block_hash) is not None:
                return
            self._snapshots[block_hash] = slot = self.pool.allocate()
        self._saves.setdefault(sequence, {})[num_blocks * BLOCK_SIZE] = slot
