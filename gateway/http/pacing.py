"""Cuts long work on the event loop into slices, so that other clients are served in between."""

import asyncio
from functools import lru_cache

# Work is counted in bytes parsed or written. A slice takes a millisecond or two.
_SLICE = 64 << 10
# What an ordinary stream or reply needs at one time, and may do without waiting.
_FIRST_SLICE = 16 << 10
# What an event or a chunk costs, apart from its bytes.
_COST_PER_ITEM = 384


@lru_cache(maxsize=1)
def _turn_lock(loop: asyncio.AbstractEventLoop) -> asyncio.Lock:
    return asyncio.Lock()


class Pacer:
    """For one burst of work. All pacers share one queue, so an iteration of the loop runs one slice."""

    __slots__ = ("_allowance",)

    def __init__(self) -> None:
        self._allowance = _FIRST_SLICE

    def spend(self, num_bytes: int) -> bool:
        """Counts one item's work. True when the slice is used up, and the caller must `wait_for_turn`."""
        self._allowance -= num_bytes + _COST_PER_ITEM
        return self._allowance <= 0

    async def wait_for_turn(self) -> None:
        async with _turn_lock(asyncio.get_running_loop()):
            await asyncio.sleep(0)
        self._allowance = _SLICE
