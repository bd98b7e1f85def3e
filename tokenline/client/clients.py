"""Clients for the native API that reconnect by themselves and raise the server's errors."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any, Self

import httpx2

from tokenline.client.calls import (
    LIMITS,
    TIMEOUT,
    auth_headers,
    call_options,
    default_url,
    delete_model_options,
    json_or_raise,
    put_model_options,
    request_path,
)
from tokenline.client.event_reader import EventReader
from tokenline.client.retry import TRANSIENT_ERRORS, RetryPolicy
from tokenline.errors import Cancelled, Unavailable
from tokenline.protocol.events import Event


def _unless_cancelled(result: dict[str, Any]) -> dict[str, Any]:
    if result["state"] == "cancelled":
        raise Cancelled(f"Request {result['id']} was cancelled.")
    return result


class Client:
    """Gives up once the server has been unreachable or full for `patience` seconds."""

    def __init__(self, url: str | None = None, patience: float = 60.0, api_key: str | None = None) -> None:
        self.url = url or default_url()
        self._retry_timeout = patience
        self._http = httpx2.Client(
            base_url=self.url, headers=auth_headers(api_key), timeout=TIMEOUT, limits=LIMITS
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
        retry_policy = RetryPolicy(self._retry_timeout, self.url)
        reader = EventReader(request_id, after, retry_policy)
        while not reader.ended:
            try:
                with self._http.stream(**reader.start_connection()) as response:
                    if response.status_code == 204:
                        reader.rewind_to_last_event()
                        continue
                    if not response.is_success:
                        response.read()
                        json_or_raise(response)
                    for line in response.iter_lines():
                        if event := reader.read_line(line):
                            yield event
                if not reader.ended:
                    raise Unavailable("The stream closed before its last event.")
            except TRANSIENT_ERRORS as error:
                time.sleep(0 if reader.ended else retry_policy.delay_after(error))
        reader.raise_if_failed()

    def stream(self, **body: Any) -> Iterator[Event]:
        """Submits, then yields the request's events."""
        return self.events(self.submit(**body))

    def generate(self, **body: Any) -> dict[str, Any]:
        """Submits, waits, and returns what `get` would."""
        request_id = self.submit(**body)
        for _ in self.events(request_id):
            pass
        return _unless_cancelled(self.get(request_id))

    def get(self, request_id: str) -> dict[str, Any]:
        return self._call(call_options("GET", request_path(request_id)))

    def cancel(self, request_id: str) -> dict[str, Any]:
        return self._call(call_options("POST", request_path(request_id, "/cancel")))

    def delete(self, request_id: str) -> None:
        self._call(call_options("DELETE", request_path(request_id)))

    def status(self) -> dict[str, Any]:
        return self._call(call_options("GET", "/v1/status"))

    def models(self) -> list[dict[str, Any]]:
        """An entry for each name of a model or an adapter."""
        return list(self._call(call_options("GET", "/v1/models"))["data"])

    def put_model(self, name: str, source: str | os.PathLike[str], **options: Any) -> dict[str, Any]:
        """Adds or replaces a model or an adapter, and returns its entry when it serves.

        `source` is a hub name, or a path on the server. This and `delete_model` need the admin key.
        """
        return self._call(put_model_options(name, source, options))

    def delete_model(self, name: str) -> None:
        self._call(delete_model_options(name))

    def _call(self, options: dict[str, Any]) -> dict[str, Any]:
        retry_policy = RetryPolicy(self._retry_timeout, self.url)
        while True:
            try:
                return json_or_raise(self._http.request(**options))
            except TRANSIENT_ERRORS as error:
                time.sleep(retry_policy.delay_after(error))


class AsyncClient:
    """`Client`, for asyncio."""

    def __init__(self, url: str | None = None, patience: float = 60.0, api_key: str | None = None) -> None:
        self.url = url or default_url()
        self._retry_timeout = patience
        self._http = httpx2.AsyncClient(
            base_url=self.url, headers=auth_headers(api_key), timeout=TIMEOUT, limits=LIMITS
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
        retry_policy = RetryPolicy(self._retry_timeout, self.url)
        reader = EventReader(request_id, after, retry_policy)
        while not reader.ended:
            try:
                async with self._http.stream(**reader.start_connection()) as response:
                    if response.status_code == 204:
                        reader.rewind_to_last_event()
                        continue
                    if not response.is_success:
                        await response.aread()
                        json_or_raise(response)
                    async for line in response.aiter_lines():
                        if event := reader.read_line(line):
                            yield event
                if not reader.ended:
                    raise Unavailable("The stream closed before its last event.")
            except TRANSIENT_ERRORS as error:
                await asyncio.sleep(0 if reader.ended else retry_policy.delay_after(error))
        reader.raise_if_failed()

    async def stream(self, **body: Any) -> AsyncIterator[Event]:
        async for event in self.events(await self.submit(**body)):
            yield event

    async def generate(self, **body: Any) -> dict[str, Any]:
        request_id = await self.submit(**body)
        async for _ in self.events(request_id):
            pass
        return _unless_cancelled(await self.get(request_id))

    async def get(self, request_id: str) -> dict[str, Any]:
        return await self._call(call_options("GET", request_path(request_id)))

    async def cancel(self, request_id: str) -> dict[str, Any]:
        return await self._call(call_options("POST", request_path(request_id, "/cancel")))

    async def delete(self, request_id: str) -> None:
        await self._call(call_options("DELETE", request_path(request_id)))

    async def status(self) -> dict[str, Any]:
        return await self._call(call_options("GET", "/v1/status"))

    async def models(self) -> list[dict[str, Any]]:
        return list((await self._call(call_options("GET", "/v1/models")))["data"])

    async def put_model(self, name: str, source: str | os.PathLike[str], **options: Any) -> dict[str, Any]:
        return await self._call(put_model_options(name, source, options))

    async def delete_model(self, name: str) -> None:
        await self._call(delete_model_options(name))

    async def _call(self, options: dict[str, Any]) -> dict[str, Any]:
        retry_policy = RetryPolicy(self._retry_timeout, self.url)
        while True:
            try:
                return json_or_raise(await self._http.request(**options))
            except TRANSIENT_ERRORS as error:
                await asyncio.sleep(retry_policy.delay_after(error))
