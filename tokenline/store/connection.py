"""Runs store operations on Redis, blocking or with asyncio."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from importlib.resources import files
from typing import Any

import msgpack
import redis
import redis.asyncio
import redis.asyncio.sentinel
import redis.sentinel

from tokenline.errors import StartupError, TokenlineError, Unavailable
from tokenline.store.addresses import TIMEOUT_SECONDS, open_pool
from tokenline.store.failures import NOT_PERMITTED, READ_ONLY, UNAVAILABLE, refusal_in, summary_of
from tokenline.store.operations import Operation, Probe, Read, Result

logger = logging.getLogger(__name__)

# A request id, the number of the first event, and the events.
PublishedEvents = tuple[bytes, int, list[bytes]]

# Each uses only those before it.
_SCRIPT_PARTS = ("base", "memory", "log", "migration", "requests", "sweep", "operations", "models", "main")
_SCRIPT = "".join(files("tokenline.store").joinpath(f"lua/{part}.lua").read_text() for part in _SCRIPT_PARTS)
# Reads of logs take turns apart, so that however many readers catch up, a new request does not wait for them.
_MAX_CONCURRENT_READS = 2
_MAX_CONCURRENT_CALLS = 5
# In place of a time, tells the script to read the clock itself.
_REDIS_CLOCK = ""


def _channel_prefix(pool: Any) -> str:
    # Unlike keys, channels are shared by all of a server's databases.
    return f"tokenline:appended:{pool.connection_kwargs.get('db', 0)}:"


def _arguments(operation: Operation[Any], channel_prefix: str, now: int | str) -> list[Any]:
    return [
        type(operation).__name__,
        msgpack.packb(operation, default=vars, use_bin_type=False),
        channel_prefix,
        now,
    ]


def _read_reply(operation: Operation[Result], reply: bytes) -> Result:
    result, failures, exhausted = msgpack.unpackb(reply, raw=True)
    for request_id in exhausted:
        logger.warning(
            "Ended a request that outgrew the room in Redis (--redis-memory)",
            extra={"request_id": request_id.decode(errors="replace")},
        )
    for request_id, cause in failures:
        logger.error(
            "%s failed in Redis, and ended its request: %s",
            type(operation).__name__,
            cause.decode(errors="replace"),
            extra={"request_id": request_id.decode(errors="replace")},
        )
    return operation.parse(result)


def _refusal(error: Exception) -> str | None:
    return refusal_in(str(error)) if isinstance(error, redis.ResponseError) else UNAVAILABLE


def _typed_error(error: Exception, doing: str) -> TokenlineError:
    if summary := _refusal(error):
        cause = str(error).partition(" script: ")[0] or "it does not answer"
        return Unavailable(f"{summary}: {cause}")
    logger.error("%s failed in Redis: %s", doing, error)
    return TokenlineError("An operation failed in Redis; the server's log has the cause.")


def check_permissions(url: str) -> None:
    """For start-up. A Redis that cannot be reached passes, since it may yet come up."""
    try:
        Store(url).run(Probe())
    except TokenlineError as error:
        if summary_of(error.message) == NOT_PERMITTED:
            raise StartupError(error.message) from error


class Store:
    """`run` raises Unavailable for an outage. `clock` gives milliseconds, in place of Redis's clock."""

    def __init__(self, url: str, clock: Callable[[], int] | None = None) -> None:
        self._pool = open_pool(redis, url)
        self._redis = redis.Redis(connection_pool=self._pool)
        self._script = self._redis.register_script(_SCRIPT)
        self._channel_prefix = _channel_prefix(self._pool)
        self._clock = clock

    def run(self, operation: Operation[Result]) -> Result:
        now = self._clock() if self._clock else _REDIS_CLOCK
        try:
            reply = self._script(args=_arguments(operation, self._channel_prefix, now))
        except (redis.RedisError, OSError) as error:
            if _refusal(error) == READ_ONLY:
                # The primary has moved, and only a new connection looks its name up again.
                self._pool.disconnect(inuse_connections=False)
            raise _typed_error(error, type(operation).__name__) from error
        return _read_reply(operation, reply)

    def ping(self) -> None:
        try:
            self._redis.ping()
        except (redis.RedisError, OSError) as error:
            raise _typed_error(error, "A ping") from error


class AsyncStore:
    """Uses a few connections, however many streams are open."""

    def __init__(self, url: str) -> None:
        self._pool = open_pool(redis.asyncio, url)
        self._read_turns = asyncio.Semaphore(_MAX_CONCURRENT_READS)
        self._other_turns = asyncio.Semaphore(_MAX_CONCURRENT_CALLS)
        self._redis = redis.asyncio.Redis(connection_pool=self._pool)
        self._script = self._redis.register_script(_SCRIPT)
        self._channel_prefix = _channel_prefix(self._pool)
        self._num_read_only_errors = 0

    async def run(self, operation: Operation[Result]) -> Result:
        turns = self._read_turns if isinstance(operation, Read) else self._other_turns
        try:
            async with asyncio.timeout(2 * TIMEOUT_SECONDS):
                await turns.acquire()
            try:
                reply = await self._script(args=_arguments(operation, self._channel_prefix, _REDIS_CLOCK))
            finally:
                turns.release()
        except (redis.RedisError, OSError) as error:
            if _refusal(error) == READ_ONLY:
                self._num_read_only_errors += 1
                with suppress(redis.RedisError, OSError):
                    await self._pool.disconnect(inuse_connections=False)
            raise _typed_error(error, type(operation).__name__) from error
        return _read_reply(operation, reply)

    async def published_events(self, follower: str) -> AsyncIterator[list[PublishedEvents]]:
        """Events of the requests that it follows. The first batch is empty, and marks when listening began.

        Ends when the primary may have moved.
        """
        num_read_only_errors = self._num_read_only_errors
        try:
            async with self._redis.pubsub() as subscription:
                await subscription.subscribe(self._channel_prefix + follower)
                ping_is_unanswered = False
                while self._num_read_only_errors == num_read_only_errors:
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
        except (redis.RedisError, OSError) as error:
            raise _typed_error(error, "Listening for events") from error
