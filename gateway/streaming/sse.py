"""Server-sent events: frames, their ids, and what a dialect provides in order to stream."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenline.errors import InvalidRequest

# No blank line follows: once it has seen an id, the OpenAI SDK parses one as an empty event.
KEEP_ALIVE = b": keep-alive\n"

_EVENT_ID = re.compile(r"(?:([A-Za-z0-9_-]{1,128}):)?([0-9]{1,12})")


@dataclass(slots=True)
class SseFrame:
    # One line of ASCII.
    data: str
    event: str | None = None
    # For clients that read a frame line by line, and need its name before its data.
    event_first: bool = field(default=False, kw_only=True)

    def serialize(self) -> str:
        if self.event is None:
            return f"data: {self.data}\n\n"
        if self.event_first:
            return f"event: {self.event}\ndata: {self.data}\n\n"
        return f"data: {self.data}\nevent: {self.event}\n\n"


class EventId(NamedTuple):
    # Empty when the client gave only a number.
    request_id: str
    number: int


def parse_event_id(text: str) -> EventId:
    match = _EVENT_ID.fullmatch(text.strip())
    if not match:
        raise InvalidRequest("An event id has the form <request id>:<number>.", "Last-Event-ID")
    return EventId(match[1] or "", int(match[2]))


def serialize_event(frames: list[SseFrame], request_id: str, number: int) -> str:
    """Only the last frame has the event's id, so that a client which has the id has all of the event."""
    last = f"id: {request_id}:{number}\n{frames[-1].serialize()}"
    if len(frames) == 1:
        return last
    return "".join([frame.serialize() for frame in frames[:-1]]) + last
