"""Runs store operations on Redis, blocking or with asyncio."""

import re
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from importlib.resources import files
from typing import Any

import msgpack
import redis
import redis.asyncio

from tokenline.errors import StartupError, Unavailable
from tokenline.store.operations import Operation, Result

# A request id, the number of the first event, and the events.
Announcement = tuple[bytes, int, list[bytes]]

_SCRIPT = files("tokenline.store").joinpath("script.lua").read_text()
_TIMEOUT_SECONDS = 5.0
# With a URL redis-py does not retry, which is right: callers recover from the state in Redis.
_OPTIONS: dict[str, Any] = {
    "protocol": 2,
    "socket_timeout": _TIMEOUT_SECONDS,
    "socket_connect_timeout": _TIMEOUT_SECONDS,
}


def without_password(url: str) -> str:
    return re.sub(r"(?<=//).*@|\?.*", "", url)


@contextmanager
def _as_unavailable() -> Iterator[None]:
    try:
        yield
    except (redis.RedisError, OSError) as error:
        raise Unavailable(f"Redis is unavailable: {error}") from error


def _pool(kind: Any, url: str, **options: Any) -> Any:
    try:
        return kind.from_url(url, **_OPTIONS, **options)
    except (ValueError, TypeError) as error:
        raise StartupError(f"--redis-url is not valid: {error}") from error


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
    """`clock` gives milliseconds, in place of Redis's own."""

    def __init__(self, url: str, clock: Callable[[], int] | None = None) -> None:
        pool = _pool(redis.ConnectionPool, url)
        self._redis = redis.Redis(connection_pool=pool)
        self._script = self._redis.register_script(_SCRIPT)
        self._channel = _channel(pool)
        self._clock = clock

    def run(self, operation: Operation[Result]) -> Result:
        with _as_unavailable():
            reply = self._script(
                args=_arguments(operation, self._channel, self._clock() if self._clock else "")
            )
        return operation.parse(msgpack.unpackb(reply, raw=True))

    def ping(self) -> None:
        with _as_unavailable():
            self._redis.ping()


class AsyncStore:
    """Uses a few connections, however many streams are open."""

    def __init__(self, url: str) -> None:
        pool = _pool(
            redis.asyncio.BlockingConnectionPool, url, max_connections=8, timeout=2 * _TIMEOUT_SECONDS
        )
        self._redis = redis.asyncio.Redis(connection_pool=pool)
        self._script = self._redis.register_script(_SCRIPT)
        self._channel = _channel(pool)

    async def run(self, operation: Operation[Result]) -> Result:
        with _as_unavailable():
            reply = await self._script(args=_arguments(operation, self._channel, ""))
        return operation.parse(msgpack.unpackb(reply, raw=True))

    async def announcements(self) -> AsyncIterator[list[Announcement]]:
        """Events as they are logged. The first batch is empty, and marks when listening began."""
        with _as_unavailable():
            async with self._redis.pubsub() as subscription:
                await subscription.subscribe(self._channel)
                answered = True
                while True:
                    message = await subscription.get_message(timeout=_TIMEOUT_SECONDS)
                    if message is None:
                        # A connection that died without closing looks just like a quiet one.
                        if not answered:
                            raise TimeoutError("no answer to a ping")
                        await subscription.ping()
                    elif message["type"] == "subscribe":
                        yield []
                    elif message["type"] == "message":
                        yield msgpack.unpackb(message["data"], raw=True)
                    answered = message is not None
