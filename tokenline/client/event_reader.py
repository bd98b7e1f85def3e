"""Reads a request's SSE lines, and remembers where to resume."""

import json
from typing import Any

from tokenline.client.calls import request_path
from tokenline.client.retry import RetryPolicy
from tokenline.errors import TokenlineError
from tokenline.protocol.events import Event, error_of


class EventReader:
    """Lasts across connections. Any sign of life from the server resets the retry policy."""

    def __init__(self, request_id: str, after: int, retry_policy: RetryPolicy) -> None:
        self.ended = False
        self._request_id = request_id
        self._last_number = after
        self._retry_policy = retry_policy
        # The fields of the SSE event that is being read.
        self._number: int | None = None
        self._data: str | None = None
        self._error: TokenlineError | None = None

    def start_connection(self) -> dict[str, Any]:
        """Drops any half-read event, and returns the options of the call that resumes the stream."""
        self._number = self._data = None
        return {
            "method": "GET",
            "url": request_path(self._request_id, "/events"),
            "params": {"after": self._last_number},
        }

    def rewind_to_last_event(self) -> None:
        """For a log with nothing more in it: its last event says how the request ended."""
        self._last_number -= 1

    def read_line(self, line: str) -> Event | None:
        if line.startswith("id:"):
            self._number = int(line.rpartition(":")[2])
        elif line.startswith("data:"):
            self._data = line.removeprefix("data:")
        elif line.startswith(":"):
            self._retry_policy.reset()
        elif not line and self._data is not None:
            return self._end_event(json.loads(self._data))
        return None

    def raise_if_failed(self) -> None:
        if self._error:
            raise self._error

    def _end_event(self, event: Event) -> Event | None:
        number = self._number
        self._number = self._data = None
        if number is None:
            # Not from the log: this gateway has failed, and the request may well go on.
            raise error_of(event)
        self._retry_policy.reset()
        self._last_number = number
        self.ended = event["type"] in ("done", "error")
        if event["type"] == "error":
            self._error = error_of(event)
            return None
        return event | {"number": number}
