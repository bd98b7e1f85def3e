"""Clients for the native API that reconnect by themselves and raise the server's own errors."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any, Self

import httpx2

from tokenline.client.calls import (
    LIMITS,
    TIMEOUT,
    TRANSIENT,
    RetryPolicy,
    call_options,
    content_of,
    default_url,
    key_headers,
    request_path,
)
from tokenline.client.cursor import Cursor
from tokenline.errors import Cancelled, Unavailable
from tokenline.protocol.events import Event


def _completed(result: dict[str, Any]) -> dict[str, Any]:
    if result["state"] == "cancelled":
        raise Cancelled(f"Request {result['id']} was cancelled.")
    return result


class Client:
    """Gives up once the server has been unreachable or full for `patience` seconds."""

    def __init__(self, url: str | None = None, patience: float = 60.0, api_key: str | None = None) -> None:
        self.url = url or default_url()
        self._patience = patience
        self._http = httpx2.Client(
            base_url=self.url, headers=key_headers(api_key), timeout=TIMEOUT, limits=LIMITS
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def submit(self, **body: Any) -> str:
        """Takes the fields of POST /v1/requests, and `idempotency_key`. Returns the request's id."""
        return str(self._call(call_options("POST", "/v1/requests", body))["id"])

    def events(self, request_id: str, after: int = 0) -> Iterator[Event]:
        """Each event once, in order and with its `number`, up to `done`. A failure is raised."""
        patience = RetryPolicy(self._patience, self.url)
        cursor = Cursor(request_id, after, patience)
        while not cursor.ended:
            try:
                with self._http.stream(**cursor.connect()) as response:
                    if response.status_code == 204:
                        cursor.nothing_after()
                        continue
                    if not response.is_success:
                        response.read()
                        content_of(response)
                    yield from filter(None, map(cursor.feed, response.iter_lines()))
                if not cursor.ended:
                    raise Unavailable("The stream closed before its last event.")
            except TRANSIENT as error:
                time.sleep(0 if cursor.ended else patience.delay_after(error))
        cursor.raise_if_failed()

    def stream(self, **body: Any) -> Iterator[Event]:
        """Submits, then yields the request's events."""
        return self.events(self.submit(**body))

    def generate(self, **body: Any) -> dict[str, Any]:
        """Submits, waits, and returns what `get` would."""
        request_id = self.submit(**body)
        for _ in self.events(request_id):
            pass
        return _completed(self.get(request_id))

    def get(self, request_id: str) -> dict[str, Any]:
        return self._call(call_options("GET", request_path(request_id)))

    def cancel(self, request_id: str) -> dict[str, Any]:
        return self._call(call_options("POST", request_path(request_id, "/cancel")))

    def delete(self, request_id: str) -> None:
        self._call(call_options("DELETE", request_path(request_id)))

    def status(self) -> dict[str, Any]:
        return self._call(call_options("GET", "/v1/status"))

    def _call(self, options: dict[str, Any]) -> dict[str, Any]:
        patience = RetryPolicy(self._patience, self.url)
        while True:
            try:
                return content_of(self._http.request(**options))
            except TRANSIENT as error:
                time.sleep(patience.delay_after(error))


class AsyncClient:
    """`Client`, for asyncio."""

    def __init__(self, url: str | None = None, patience: float = 60.0, api_key: str | None = None) -> None:
        self.url = url or default_url()
        self._patience = patience
        self._http = httpx2.AsyncClient(
            base_url=self.url, headers=key_headers(api_key), timeout=TIMEOUT, limits=LIMITS
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *details: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._http.aclose()

    async def submit(self, **body: Any) -> str:
        return str((await self._call(call_options("POST", "/v1/requests", body)))["id"])

    async def events(self, request_id: str, after: int = 0) -> AsyncIterator[Event]:
        patience = RetryPolicy(self._patience, self.url)
        cursor = Cursor(request_id, after, patience)
        while not cursor.ended:
            try:
                async with self._http.stream(**cursor.connect()) as response:
                    if response.status_code == 204:
                        cursor.nothing_after()
                        continue
                    if not response.is_success:
                        await response.aread()
                        content_of(response)
                    async for line in response.aiter_lines():
                        if event := cursor.feed(line):
                            yield event
                if not cursor.ended:
                    raise Unavailable("The stream closed before its last event.")
            except TRANSIENT as error:
                await asyncio.sleep(0 if cursor.ended else patience.delay_after(error))
        cursor.raise_if_failed()

    async def stream(self, **body: Any) -> AsyncIterator[Event]:
        async for event in self.events(await self.submit(**body)):
            yield event

    async def generate(self, **body: Any) -> dict[str, Any]:
        request_id = await self.submit(**body)
        async for _ in self.events(request_id):
            pass
        return _completed(await self.get(request_id))

    async def get(self, request_id: str) -> dict[str, Any]:
        return await self._call(call_options("GET", request_path(request_id)))

    async def cancel(self, request_id: str) -> dict[str, Any]:
        return await self._call(call_options("POST", request_path(request_id, "/cancel")))

    async def delete(self, request_id: str) -> None:
        await self._call(call_options("DELETE", request_path(request_id)))

    async def status(self) -> dict[str, Any]:
        return await self._call(call_options("GET", "/v1/status"))

    async def _call(self, options: dict[str, Any]) -> dict[str, Any]:
        patience = RetryPolicy(self._patience, self.url)
        while True:
            try:
                return content_of(await self._http.request(**options))
            except TRANSIENT as error:
                await asyncio.sleep(patience.delay_after(error))
