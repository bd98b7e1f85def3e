"""Decodes a compressed body piece by piece, so that the limits and budgets inside it count decoded bytes."""

import asyncio
import zlib

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenline.errors import InvalidRequest, UnsupportedParameter
from tokenline.schemas.limits import MAX_GZIP_MEMBERS
from tokenline.schemas.reading import check_body_size

_HEADER = "Content-Encoding"
_ENCODINGS = ("gzip", "x-gzip", "deflate")
# Other words compress nothing: Java's clients often put their charset in this header.
_COMPRESSIONS = frozenset({*_ENCODINGS, "br", "zstd", "compress", "x-compress"})
# The most that is read, and the most that is made, in one turn of the event loop.
_PIECE_BYTES = 64 << 10
_GZIP_WINDOW = 16 + zlib.MAX_WBITS


class ContentEncodingMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # No other method's body is read, and a client may send the header with every call.
        if scope["method"] in ("POST", "PUT") and (encoding := _compression_of(scope)):
            described_encoded = (b"content-encoding", b"content-length")
            scope["headers"] = [header for header in scope["headers"] if header[0] not in described_encoded]
            receive = _DecodedBody(encoding, receive).receive
        await self._app(scope, receive, send)


def _compression_of(scope: Scope) -> str:
    words = ",".join(Headers(scope=scope).getlist(_HEADER)).lower().split(",")
    return ", ".join(word for word in map(str.strip, words) if word in _COMPRESSIONS)


class _DecodedBody:
    """Its errors arise where the route reads the body, and so take the form of the route's dialect."""

    def __init__(self, encoding: str, receive: Receive) -> None:
        self._encoding = encoding
        self._receive = receive
        self._decoder = _Decoder(encoding)
        self._encoded_size = 0
        self._has_all_input = False

    async def receive(self) -> Message:
        if self._decoder.has_more:
            await asyncio.sleep(0)
        else:
            message = await self._receive()
            if message["type"] != "http.request":
                return message
            self._encoded_size += len(message.get("body", b""))
            if not self._encoded_size:
                # A route that takes no body reads it too, as it listens for a disconnect.
                return message
            self._check_encoded()
            self._decoder.feed(message.get("body", b""))
            self._has_all_input = not message.get("more_body", False)
        try:
            piece = self._decoder.next_piece()
        except zlib.error as error:
            raise self._invalid(str(error).rpartition(": ")[2]) from None
        more_body = self._decoder.has_more or not self._has_all_input
        if not more_body and not self._decoder.is_complete:
            raise self._invalid("it is cut short")
        return {"type": "http.request", "body": piece, "more_body": more_body}

    def _check_encoded(self) -> None:
        if self._encoding not in _ENCODINGS:
            raise UnsupportedParameter(
                f"{_HEADER} `{self._encoding[:100]}` is not supported. Use gzip, deflate or none.", _HEADER
            )
        check_body_size(self._encoded_size)

    def _invalid(self, reason: str) -> InvalidRequest:
        return InvalidRequest(f"The body is not valid {self._encoding}: {reason}.", _HEADER)


class _Decoder:
    def __init__(self, encoding: str) -> None:
        self._is_gzip = encoding != "deflate"
        self._input = memoryview(b"")
        self._stream: zlib._Decompress | None = None
        self._num_members = 0
        self._may_hold_output = False

    @property
    def has_more(self) -> bool:
        """Whether `next_piece` has work to do before it is fed again."""
        return bool(self._input) or self._may_hold_output

    @property
    def is_complete(self) -> bool:
        return self._stream is not None and self._stream.eof

    def feed(self, data: bytes) -> None:
        self._input = memoryview(data)

    def next_piece(self) -> bytes:
        if not self.has_more:
            return b""
        if self._stream is None or self._stream.eof:
            self._stream = zlib.decompressobj(self._begin_member())
        offered = self._input[:_PIECE_BYTES]
        piece = self._stream.decompress(offered, _PIECE_BYTES)
        unread = self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail
        self._input = self._input[len(offered) - len(unread) :]
        self._may_hold_output = len(piece) == _PIECE_BYTES and not self._stream.eof
        return piece

    def _begin_member(self) -> int:
        """Gives zlib's `wbits`. A gzip body may be several streams, one after another."""
        self._num_members += 1
        if self._is_gzip:
            if self._num_members > MAX_GZIP_MEMBERS:
                raise zlib.error(f"it is over the limit of {MAX_GZIP_MEMBERS} members")
            return _GZIP_WINDOW
        if self._num_members > 1:
            raise zlib.error("there is data after its end")
        # Some clients leave out zlib's header, whose first four bits name the method.
        return zlib.MAX_WBITS if self._input[0] & 0x0F == zlib.DEFLATED else -zlib.MAX_WBITS
