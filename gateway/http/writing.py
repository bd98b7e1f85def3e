"""Writes responses: a short one at once, and a long one in slices, no faster than its client reads."""

from collections.abc import Callable, Iterable, Mapping

from fastapi import Response
from starlette.types import Receive, Scope, Send

from gateway.http.long_json import JsonTemplate
from gateway.http.pacing import Pacer
from tokenline.protocol.events import compact_json

_MAX_SHORT_BODY_BYTES = 256 << 10


def json_response(content: object, status: int = 200, request_id: str | None = None) -> Response:
    return Response(compact_json(content), status, _id_header(request_id), media_type="application/json")


async def long_json_response(content: object, status: int = 200, request_id: str | None = None) -> Response:
    """`content` may hold long values."""
    chunks = JsonTemplate.of(content).chunks
    return await long_response(chunks, status, _id_header(request_id), "application/json")


async def long_response(
    make_chunks: Callable[[], Iterable[bytes]], status: int, headers: Mapping[str, str], media_type: str
) -> Response:
    """A long body is made twice, first only to learn its Content-Length, and so is never held whole."""
    size, body = await measure(make_chunks())
    if body is not None:
        return Response(body, status, headers, media_type)
    response = _LongResponse(make_chunks(), status, headers, media_type)
    response.headers["content-length"] = str(size)
    return response


async def measure(chunks: Iterable[bytes]) -> tuple[int, bytes | None]:
    """The chunks' total size, and their bytes if that is small."""
    pacer = Pacer()
    size = 0
    first_chunks = []
    for chunk in chunks:
        size += len(chunk)
        if size <= _MAX_SHORT_BODY_BYTES:
            first_chunks.append(chunk)
        if pacer.spend(len(chunk)):
            await pacer.wait_for_turn()
    return size, b"".join(first_chunks) if size <= _MAX_SHORT_BODY_BYTES else None


class BodyWriter:
    """Gathers a body's chunks, and sends them at the end of each slice of work."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._unsent: list[bytes] = []
        self._pacer = Pacer()

    async def write(self, chunk: bytes, bytes_parsed: int = 0) -> None:
        if chunk:
            self._unsent.append(chunk)
        if self._pacer.spend(len(chunk) + bytes_parsed):
            await self._send_unsent()
            await self._pacer.wait_for_turn()

    async def flush(self) -> None:
        """Ends a burst of work."""
        await self._send_unsent()
        self._pacer = Pacer()

    async def end(self, last_chunk: bytes = b"") -> None:
        await self._send({"type": "http.response.body", "body": b"".join([*self._unsent, last_chunk])})

    async def _send_unsent(self) -> None:
        if self._unsent:
            body = b"".join(self._unsent)
            self._unsent.clear()
            # This waits while the socket's buffer is full.
            await self._send({"type": "http.response.body", "body": body, "more_body": True})


class _LongResponse(Response):
    def __init__(
        self, chunks: Iterable[bytes], status: int, headers: Mapping[str, str], media_type: str
    ) -> None:
        super().__init__(b"", status, headers, media_type)
        self._chunks = chunks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        writer = BodyWriter(send)
        for chunk in self._chunks:
            await writer.write(chunk)
        await writer.end()


def _id_header(request_id: str | None) -> dict[str, str]:
    return {"x-request-id": request_id} if request_id else {}
