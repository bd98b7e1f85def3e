"""Reads a request's SSE lines, and remembers where to resume."""

import json
from typing import Any

from tokenline.client.calls import RetryPolicy, request_path
from tokenline.errors import TokenlineError
from tokenline.protocol.events import Event, error_of


class Cursor:
    def __init__(self, request_id: str, after: int, patience: RetryPolicy) -> None:
        self.ended = False
        self._request_id = request_id
        self._after = after
        self._patience = patience
        self._number: int | None = None
        self._data: str | None = None
        self._error: TokenlineError | None = None

    def connect(self) -> dict[str, Any]:
        self._number = self._data = None
        return {
            "method": "GET",
            "url": request_path(self._request_id, "/events"),
            "params": {"after": self._after},
        }

    def nothing_after(self) -> None:
        """The log ends at the cursor, so ask for that last event again."""
        self._after -= 1

    def feed(self, line: str) -> Event | None:
        if line.startswith("id:"):
            self._number = int(line.rpartition(":")[2])
        elif line.startswith("data:"):
            self._data = line[5:]
        elif line.startswith(":"):
            self._patience.reset()
        if line or self._data is None:
            return None
        event: Event = json.loads(self._data)
        number, self._number, self._data = self._number, None, None
        if number is None:
            # Not from the log: this gateway has failed, and the request may well go on.
            raise error_of(event)
        self._patience.reset()
        self._after, self.ended = number, event["type"] in ("done", "error")
        if event["type"] == "error":
            self._error = error_of(event)
            return None
        return event | {"number": number}

    def raise_if_failed(self) -> None:
        if self._error:
            raise self._error
