"""Bounds the tokenizer calls of one gateway, which the broker forwards without counting them."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from tokenline.errors import Overloaded

MAX_BYTES_PER_KEY = 32 << 20
MAX_BYTES = 128 << 20
# What a call counts as at least, for its connection and its task.
_MIN_CALL_BYTES = 32 << 10


class TokenizerCallQueue:
    """Each tenant has a few calls at the tokenizers. More wait here, and past a bound they are refused."""

    def __init__(self, max_running_per_tenant: int) -> None:
        self._max_running_per_tenant = max_running_per_tenant
        self._bytes_by_tenant: Counter[str] = Counter()
        # There are only as many tenants as API keys.
        self._slots_by_tenant: dict[str, asyncio.Semaphore] = {}

    @asynccontextmanager
    async def turn(self, tenant: str, num_bytes: int) -> AsyncIterator[None]:
        num_bytes = max(num_bytes, _MIN_CALL_BYTES)
        if self._bytes_by_tenant[tenant] + num_bytes > MAX_BYTES_PER_KEY:
            raise Overloaded(_refusal("This API key", MAX_BYTES_PER_KEY))
        if self._bytes_by_tenant.total() + num_bytes > MAX_BYTES:
            raise Overloaded(_refusal("This gateway", MAX_BYTES))
        slots = self._slots_by_tenant.setdefault(tenant, asyncio.Semaphore(self._max_running_per_tenant))
        with self.holding(tenant, num_bytes):
            async with slots:
                yield

    @contextmanager
    def holding(self, tenant: str, num_bytes: int) -> Iterator[None]:
        """Counts memory against the bounds, such as that of a result which a client has yet to read."""
        self._bytes_by_tenant[tenant] += num_bytes
        try:
            yield
        finally:
            self._bytes_by_tenant[tenant] -= num_bytes


def _refusal(subject: str, limit: int) -> str:
    return f"{subject} is at its limit of {limit >> 20} MiB of unfinished /tokenize and /detokenize calls."
