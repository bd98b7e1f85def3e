"""Spaces out long stretches of work, so that open streams go on between them."""

import asyncio
import time
from contextvars import ContextVar
from functools import cache

# A token needs several turns of the loop to get from Redis to its client, so one free turn is too little.
_PAUSE_PER_SECOND_OF_WORK = 0.25
LARGE_BYTES = 64 << 10

# Whether the request that is being handled came with a large body.
has_large_body: ContextVar[bool] = ContextVar("has_large_body", default=False)


@cache
def _lock_of(loop: asyncio.AbstractEventLoop) -> asyncio.Lock:
    return asyncio.Lock()


async def take_turn() -> None:
    """Call before work that may hold the event loop for long. The turn lasts until the caller next waits.

    Turns are given in order, and each is followed by a pause in proportion to its length.
    """
    loop = asyncio.get_running_loop()
    lock = _lock_of(loop)
    await lock.acquire()
    started_at = time.thread_time()

    def pause_then_release() -> None:
        loop.call_later(_PAUSE_PER_SECOND_OF_WORK * (time.thread_time() - started_at), lock.release)

    loop.call_soon(pause_then_release)


async def take_turn_if_large() -> None:
    """Call between steps whose work grows with the body. An ordinary request does not wait."""
    if has_large_body.get():
        await take_turn()


async def take_turn_for(num_bytes: int) -> None:
    """The same, for work on this much of something other than the body."""
    if num_bytes > LARGE_BYTES:
        await take_turn()
