"""An ordinary stream and ordinary short requests, timed in a process that does nothing else."""

import asyncio
import multiprocessing
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

import aiohttp

_STREAM_TOKENS = 8192
_SHORT_TOKENS = 4
_SECONDS_BETWEEN_REQUESTS = 0.2
# Tokens are read in batches, to leave the cores to the server. A wait is measured too long by this much.
_SECONDS_BETWEEN_READS = 0.005
# For a token of each kind, after a case has ended.
_MAX_REPORT_SECONDS = 10


@dataclass
class Waits:
    # Between two tokens of the stream, or from the last token of one stream to the first of the next.
    stream: float = 0
    first_token: float = 0
    # Requests that got 429, which ends their wait.
    num_overloaded: int = 0
    errors: list[str] = field(default_factory=list)


class Bystander:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def take_waits(self, at_once: bool = False) -> Waits:
        """The longest since the last call. Waits for fresh tokens first, so that a late stall is counted."""
        self._connection.send(0 if at_once else _MAX_REPORT_SECONDS)
        return self._connection.recv()


@contextmanager
def start_bystander(url: str, key: str) -> Iterator[Bystander]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_main, args=(url, key, theirs), daemon=True)
    process.start()
    theirs.close()
    try:
        bystander = Bystander(ours)
        # Leaves out its start-up.
        bystander.take_waits()
        yield bystander
    finally:
        process.kill()
        process.join()


class _Stopwatch:
    """Keeps the longest wait, one that is still going on included."""

    def __init__(self) -> None:
        self.stopped = asyncio.Event()
        self._started_at: float | None = None
        self._longest = 0.0

    def start(self) -> None:
        self._started_at = time.monotonic()

    def stop(self) -> None:
        self._longest = max(self._longest, self._elapsed)
        self._started_at = None
        self.stopped.set()

    def take_longest(self) -> float:
        longest, self._longest = max(self._longest, self._elapsed), 0.0
        return longest

    @property
    def _elapsed(self) -> float:
        return 0 if self._started_at is None else time.monotonic() - self._started_at


class _Client:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._waits = Waits()
        self._stream = _Stopwatch()
        self._first_token = _Stopwatch()
        self._request_is_due = asyncio.Event()

    async def run_streams(self) -> None:
        while True:
            async for _ in self._tokens(_STREAM_TOKENS):
                self._stream.stop()
                self._stream.start()
                await asyncio.sleep(_SECONDS_BETWEEN_READS)

    async def run_short_requests(self) -> None:
        while True:
            self._request_is_due.clear()
            self._first_token.stopped.clear()
            self._first_token.start()
            async for _ in self._tokens(_SHORT_TOKENS):
                self._first_token.stop()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._request_is_due.wait(), _SECONDS_BETWEEN_REQUESTS)

    async def take_waits(self, max_seconds: float) -> Waits:
        self._request_is_due.set()
        self._stream.stopped.clear()
        self._first_token.stopped.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(max_seconds):
                await asyncio.gather(self._stream.stopped.wait(), self._first_token.stopped.wait())
        waits, self._waits = self._waits, Waits()
        waits.stream, waits.first_token = self._stream.take_longest(), self._first_token.take_longest()
        return waits

    async def _tokens(self, max_tokens: int) -> AsyncIterator[None]:
        """Yields whenever tokens have come, and for a 429. Keep-alive comments do not count."""
        body = {"prompt": "Once upon a time", "max_tokens": max_tokens, "ignore_eos": True, "stream": True}
        tail = b""
        try:
            async with self._session.post("/v1/completions", json=body) as response:
                async for chunk in response.content.iter_any():
                    tail = (tail + chunk)[-300:]
                    if b'"text":' in chunk:
                        yield
            if tail.endswith(b"[DONE]\n\n"):
                return
            if response.status == 429:
                self._waits.num_overloaded += 1
                yield
            else:
                self._waits.errors.append(f"{response.status} {tail.decode(errors='replace').strip()}")
        except aiohttp.ClientError as error:
            self._waits.errors.append(repr(error))
        await asyncio.sleep(_SECONDS_BETWEEN_REQUESTS)


async def _serve(url: str, key: str, connection: Connection) -> None:
    headers = {"authorization": f"Bearer {key}"}
    async with (
        aiohttp.ClientSession(url, headers=headers, timeout=aiohttp.ClientTimeout()) as session,
        asyncio.TaskGroup() as tasks,
    ):
        client = _Client(session)
        tasks.create_task(client.run_streams())
        tasks.create_task(client.run_short_requests())
        while True:
            max_seconds = await asyncio.to_thread(connection.recv)
            connection.send(await client.take_waits(max_seconds))


def _main(url: str, key: str, connection: Connection) -> None:
    asyncio.run(_serve(url, key, connection))
