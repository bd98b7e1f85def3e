"""Runs store operations on Redis, blocking or with asyncio."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from importlib.resources import files
from typing import Any

import msgpack
import redis
import redis.asyncio
import redis.asyncio.sentinel
import redis.sentinel

from tokenline.errors import Unavailable
from tokenline.store.addresses import TIMEOUT_SECONDS, open_pool
from tokenline.store.operations import Operation, Result

# A request id, the number of the first event, and the events.
PublishedEvents = tuple[bytes, int, list[bytes]]

_SCRIPT = files("tokenline.store").joinpath("script.lua").read_text()
_MAX_CONCURRENT_CALLS = 7
# In place of a time, tells the script to read the clock itself.
_REDIS_CLOCK = ""


@contextmanager
def _as_unavailable() -> Iterator[None]:
    try:
        yield
    except (redis.RedisError, OSError) as error:
        raise Unavailable(f"Redis is unavailable: {str(error) or 'it does not answer'}") from error


def _channel(pool: Any) -> str:
    # Unlike keys, channels are shared by all of a server's databases.
    return f"tokenline:appended:{pool.connection_kwargs.get('db', 0)}"


def _arguments(operation: Operation[Any], channel: str, now: int | str) -> list[Any]:
    return [
        type(operation).__name__,
        msgpack.packb(operation, default=vars, use_bin_type=False),
        channel,
        now,
    ]


class Store:
    """`clock` gives milliseconds, in place of Redis's clock."""

    def __init__(self, url: str, clock: Callable[[], int] | None = None) -> None:
        pool = open_pool(redis, url)
        self._redis = redis.Redis(connection_pool=pool)
        self._script = self._redis.register_script(_SCRIPT)
        self._channel = _channel(pool)
        self._clock = clock

    def run(self, operation: Operation[Result]) -> Result:
        now = self._clock() if self._clock else _REDIS_CLOCK
        with _as_unavailable():
            reply = self._script(args=_arguments(operation, self._channel, now))
        return operation.parse(msgpack.unpackb(reply, raw=True))

    def ping(self) -> None:
        with _as_unavailable():
            self._redis.ping()


class AsyncStore:
    """Uses a few connections, however many streams are open."""

    def __init__(self, url: str) -> None:
        pool = open_pool(redis.asyncio, url)
        self._semaphore = asyncio.Semaphore(_MAX_CONCURRENT_CALLS)
        self._redis = redis.asyncio.Redis(connection_pool=pool)
        self._script = self._redis.register_script(_SCRIPT)
        self._channel = _channel(pool)

    async def run(self, operation: Operation[Result]) -> Result:
        with _as_unavailable():
            async with asyncio.timeout(2 * TIMEOUT_SECONDS):
                await self._semaphore.acquire()
            try:
                reply = await self._script(args=_arguments(operation, self._channel, _REDIS_CLOCK))
            finally:
                self._semaphore.release()
        return operation.parse(msgpack.unpackb(reply, raw=True))

    async def published_events(self) -> AsyncIterator[list[PublishedEvents]]:
        """Events as they are logged. The first batch is empty, and marks when listening began."""
        with _as_unavailable():
            async with self._redis.pubsub() as subscription:
                await subscription.subscribe(self._channel)
                ping_is_unanswered = False
                while True:
                    message = await subscription.get_message(timeout=TIMEOUT_SECONDS)
                    if message is None:
                        # A connection that died without closing looks just like a quiet one.
                        if ping_is_unanswered:
                            raise TimeoutError("no answer to a ping")
                        await subscription.ping()
                    elif message["type"] == "subscribe":
                        yield []
                    elif message["type"] == "message":
                        yield msgpack.unpackb(message["data"], raw=True)
                    ping_is_unanswered = message is None
