"""JSON replies that would hold the event loop, or too much memory, if they were written at once."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import chain, islice

from fastapi import Response
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from tokenline.protocol.events import compact_json


def piecewise_json_response(
    opening: str, parts: Iterable[object], closing: str, while_sending: AbstractContextManager[None]
) -> Response:
    """`parts` are slices of one list or one string, whose brackets or quotes `opening` and `closing` have."""
    pieces = _pieces(parts)
    first_pieces = list(islice(pieces, 2))
    if len(first_pieces) < 2:
        return Response("".join([opening, *first_pieces, closing]), media_type="application/json")
    return _PiecewiseResponse(chain([opening], first_pieces, pieces, [closing]), while_sending)


def slices(length: int, slice_length: int, start: int = 0) -> Iterator[slice]:
    return (slice(first, first + slice_length) for first in range(start, length, slice_length))


def _pieces(parts: Iterable[object]) -> Iterator[str]:
    for index, part in enumerate(parts):
        separator = "," if index and isinstance(part, list) else ""
        yield separator + compact_json(part)[1:-1]


class _PiecewiseResponse(StreamingResponse):
    def __init__(self, pieces: Iterable[str], while_sending: AbstractContextManager[None]) -> None:
        super().__init__(_one_in_each_turn(pieces), media_type="application/json")
        self._while_sending = while_sending

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._while_sending:
            await super().__call__(scope, receive, send)


async def _one_in_each_turn(pieces: Iterable[str]) -> AsyncIterator[str]:
    for piece in pieces:
        yield piece
        # Sending waits only for a client that has fallen behind.
        await asyncio.sleep(0)
