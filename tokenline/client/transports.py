"""HTTP transports with which the official OpenAI and Anthropic SDKs resume a broken reply."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, closing
from functools import cache, partial
from typing import Any

from httpx2 import AsyncBaseTransport, BaseTransport, Request, Response

from tokenline.client.resumable_call import (
    ResumableCall,
    TransportState,
    http_library,
    is_event_stream,
    is_from_tokenline,
    is_resumable,
)

# As in the SDKs' own clients.
_LIMITS = {"max_connections": 1000, "max_keepalive_connections": 100}


@cache
def _as_subclass(stream_type: type, base: type) -> type:
    """An HTTP library takes only streams that derive from its own base class."""
    return type(stream_type.__name__, (stream_type, base), {})


class ResumingTransport(BaseTransport):
    """For `http_client=httpx2.Client(transport=ResumingTransport())`, or the same with `httpx`.

    It sends through `transport`, which is where to set TLS options or a proxy. It gives up once the server
    has been away for `patience` seconds.
    """

    def __init__(self, transport: Any = None, *, patience: float = 60.0) -> None:
        self._transport = transport
        self._state = TransportState(patience)
        self._lock = threading.Lock()

    def handle_request(self, request: Request) -> Response:
        http = http_library(request)
        with self._lock:
            if self._transport is None:
                self._transport = http.HTTPTransport(limits=http.Limits(**_LIMITS))
        if not is_resumable(request):
            return self._send(request)
        request.read()
        call = ResumableCall(request, self._state)
        response = self._connect(call)
        if not is_from_tokenline(response):
            return response
        if not is_event_stream(response):
            return call.decoded_response(response, http.ByteStream(response.content))
        stream_type = _as_subclass(_ResumingStream, http.SyncByteStream)
        return call.decoded_response(response, stream_type(call, response, partial(self._connect, call)))

    def close(self) -> None:
        self._state.is_closed = True
        if self._transport is not None:
            self._transport.close()

    def _send(self, request: Request) -> Response:
        response: Response = self._transport.handle_request(request)
        return response

    def _connect(self, call: ResumableCall) -> Response:
        while True:
            try:
                response = self._send(call.next_request())
                if call.must_read_body(response):
                    with closing(response):
                        response.read()
            except call.http.RequestError as error:
                time.sleep(call.delay_after_error(error))
                continue
            delay = call.delay_after_response(response)
            if delay is None:
                return response
            response.close()
            time.sleep(delay)


class _ResumingStream:
    def __init__(self, call: ResumableCall, response: Response, reconnect: Callable[[], Response]) -> None:
        call.is_streaming = True
        self._call = call
        self._response = response
        self._reconnect = reconnect

    def __iter__(self) -> Iterator[bytes]:
        call = self._call
        with closing(self):
            while True:
                try:
                    for chunk in self._response.iter_bytes():
                        if events := call.feed(chunk):
                            yield events
                    failure = call.early_end()
                except call.http.RequestError as error:
                    failure = error
                self._response.close()
                if call.events.ended:
                    return
                time.sleep(call.delay_after_error(failure))
                self._response = self._reconnect()
                call.check_resumed(self._response)

    def close(self) -> None:
        self._call.is_closed = True
        self._response.close()


class AsyncResumingTransport(AsyncBaseTransport):
    """`ResumingTransport`, for an `AsyncClient` on asyncio."""

    def __init__(self, transport: Any = None, *, patience: float = 60.0) -> None:
        self._transport = transport
        self._state = TransportState(patience)

    async def handle_async_request(self, request: Request) -> Response:
        http = http_library(request)
        if self._transport is None:
            self._transport = http.AsyncHTTPTransport(limits=http.Limits(**_LIMITS))
        if not is_resumable(request):
            return await self._send(request)
        await request.aread()
        call = ResumableCall(request, self._state)
        response = await self._connect(call)
        if not is_from_tokenline(response):
            return response
        if not is_event_stream(response):
            return call.decoded_response(response, http.ByteStream(response.content))
        stream_type = _as_subclass(_AsyncResumingStream, http.AsyncByteStream)
        return call.decoded_response(response, stream_type(call, response, partial(self._connect, call)))

    async def aclose(self) -> None:
        self._state.is_closed = True
        if self._transport is not None:
            await self._transport.aclose()

    async def _send(self, request: Request) -> Response:
        response: Response = await self._transport.handle_async_request(request)
        return response

    async def _connect(self, call: ResumableCall) -> Response:
        while True:
            try:
                response = await self._send(call.next_request())
                if call.must_read_body(response):
                    async with aclosing(response):
                        await response.aread()
            except call.http.RequestError as error:
                await asyncio.sleep(call.delay_after_error(error))
                continue
            delay = call.delay_after_response(response)
            if delay is None:
                return response
            await response.aclose()
            await asyncio.sleep(delay)


class _AsyncResumingStream:
    def __init__(
        self, call: ResumableCall, response: Response, reconnect: Callable[[], Awaitable[Response]]
    ) -> None:
        call.is_streaming = True
        self._call = call
        self._response = response
        self._reconnect = reconnect

    async def __aiter__(self) -> AsyncIterator[bytes]:
        call = self._call
        async with aclosing(self):
            while True:
                try:
                    async for chunk in self._response.aiter_bytes():
                        if events := call.feed(chunk):
                            yield events
                    failure = call.early_end()
                except call.http.RequestError as error:
                    failure = error
                await self._response.aclose()
                if call.events.ended:
                    return
                await asyncio.sleep(call.delay_after_error(failure))
                self._response = await self._reconnect()
                call.check_resumed(self._response)

    async def aclose(self) -> None:
        self._call.is_closed = True
        await self._response.aclose()
