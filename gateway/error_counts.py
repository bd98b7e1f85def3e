"""Counts the errors that are in no request's log, and adds them to the metrics' totals in Redis."""

import asyncio
from collections import Counter
from weakref import WeakSet

from tokenline.errors import Cancelled, TokenlineError
from tokenline.store.connection import AsyncStore
from tokenline.store.operations import Count, Totals

_REDIS_TIMEOUT_SECONDS = 2

# By error code.
_unreported: Counter[str] = Counter()
_counted_by_redis: WeakSet[TokenlineError] = WeakSet()


def count_error(error: TokenlineError) -> None:
    if not isinstance(error, Cancelled) and not is_from_log(error):
        _unreported[error.code] += 1


def mark_counted(error: TokenlineError) -> None:
    """For an error read from a request's log, which Redis counted when it was logged."""
    _counted_by_redis.add(error)


def is_from_log(error: TokenlineError) -> bool:
    return error in _counted_by_redis


async def flush_error_counts(store: AsyncStore, models: tuple[str, ...] = ()) -> Totals | None:
    """Adds this gateway's errors to the totals, and gives those, with the own totals of `models`.

    None if Redis does not answer soon.
    """
    counts = _unreported.copy()
    _unreported.clear()
    added = {f"error:{code}": count for code, count in counts.items()}
    try:
        return await asyncio.wait_for(store.run(Count(added, models)), _REDIS_TIMEOUT_SECONDS)
    except (TokenlineError, TimeoutError):
        _unreported.update(counts)
        return None


async def report_error_counts(store: AsyncStore) -> None:
    while True:
        await asyncio.sleep(1)
        if _unreported:
            await flush_error_counts(store)
