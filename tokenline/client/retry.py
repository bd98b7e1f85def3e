"""Decides whether to try a call again after a failure, and how soon."""

import time

import httpx2

from tokenline.errors import Overloaded, TokenlineError, Unavailable

TRANSIENT_ERRORS = (httpx2.TransportError, Unavailable, Overloaded)

_FIRST_DELAY_SECONDS = 0.1
_MAX_DELAY_SECONDS = 1.0


class RetryPolicy:
    """Exponential backoff, until failures have gone on for `timeout` seconds."""

    def __init__(self, timeout: float, url: str) -> None:
        self._timeout = timeout
        self._url = url
        self.reset()

    def reset(self) -> None:
        self._failing_since: float | None = None
        self._next_delay = _FIRST_DELAY_SECONDS

    def next_delay(self) -> float | None:
        """The seconds to wait after a failure, or None when there is to be no other try."""
        now = time.monotonic()
        if self._failing_since is None:
            self._failing_since = now
        if now - self._failing_since >= self._timeout:
            return None
        delay = self._next_delay
        self._next_delay = min(_MAX_DELAY_SECONDS, 2 * delay)
        return delay

    def delay_after(self, error: Exception) -> float:
        """As `next_delay`, but raises when there is to be no other try."""
        if (delay := self.next_delay()) is not None:
            return delay
        if isinstance(error, TokenlineError):
            raise error
        raise Unavailable(f"Cannot reach {self._url}: {str(error) or type(error).__name__}") from error
