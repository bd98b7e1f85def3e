"""What a dialect provides in order to turn a log into a reply. Each call must do little work.

A renderer keeps whatever grows with the log in its `spool`, which the response closes.
"""

import json
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json

from gateway.http.long_json import JsonTemplate, LongValue
from gateway.http.spool import Spool
from gateway.streaming.sse import SseFrame
from tokenline.errors import TokenlineError
from tokenline.protocol.events import Event


def parse_json(data: bytes) -> Any:
    """For what the server itself has stored."""
    try:
        return from_json(data)
    except ValueError:
        # Half of a surrogate pair.
        return json.loads(data)


@dataclass(slots=True)
class LongFrame(SseFrame):
    """Its `data` is the text of a `JsonTemplate`."""

    long_values: list[LongValue] = field(default_factory=list)


def json_frame(value: object, event: str | None = None) -> SseFrame:
    """`value` may hold long values, which are read before the renderer is given its next event."""
    text, long_values = JsonTemplate.of(value)
    return LongFrame(text, event, long_values) if long_values else SseFrame(text, event)


class Renderer:
    def __init__(self, spool: Spool | None = None) -> None:
        self.spool = spool or Spool()


class BodyRenderer(Renderer):
    """Adds a log up to one JSON body."""

    def apply(self, event: Event) -> None:
        """Is given every event, in order."""
        raise NotImplementedError

    def body(self) -> object:
        """It may hold long values."""
        raise NotImplementedError


class StreamRenderer(Renderer):
    """Turns each event into frames. It may keep state, since it is given the events in order."""

    def event_frames(self, data: bytes) -> list[SseFrame]:
        raise NotImplementedError

    def skip(self, data: bytes) -> None:
        """Takes an event that the client has from before it resumed. This is never the last one."""
        raise NotImplementedError

    def error_frame(self, error: TokenlineError) -> SseFrame:
        """The last frame of a stream that breaks while its request may live on."""
        raise NotImplementedError
