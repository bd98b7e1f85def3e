"""Lends the free blocks that a large waiting sequence cannot use yet to sequences that pass it.

Those are pre-empted as soon as their blocks would let it start, so passing never makes it wait longer.
"""

from gpu_workers.engine.kv_cache_manager import KVCacheManager, Room
from gpu_workers.engine.sequence import Sequence


class Backfill:
    def __init__(self, kv_cache: KVCacheManager) -> None:
        self._kv_cache = kv_cache
        # By running sequence, oldest first: those that it passed.
        self._passed: dict[Sequence, list[Sequence]] = {}

    def __contains__(self, running: Sequence) -> bool:
        return running in self._passed

    def add(self, running: Sequence, passed: list[Sequence]) -> None:
        if passed:
            self._passed[running] = passed

    def discard(self, running: Sequence) -> None:
        self._passed.pop(running, None)

    def may_pass(self, waiting: Sequence, shortage: Room) -> bool:
        """Only while it lacks more than those that passed it could be holding."""
        for running in self._passers_of(waiting):
            shortage = shortage.less(self._kv_cache.room_made_by(running, with_shared=True))
        return shortage.is_any

    def victim_for(self, waiting: Sequence, shortage: Room) -> Sequence | None:
        """The last one that passed it, if they can make up its shortage between them."""
        passers = self._passers_of(waiting)
        for running in passers:
            shortage = shortage.less(self._kv_cache.room_made_by(running, with_shared=False))
        return None if shortage.is_any else passers[-1]

    def _passers_of(self, waiting: Sequence) -> list[Sequence]:
        return [running for running, passed in self._passed.items() if waiting in passed]
