"""How a client words a call, reads the answer, and decides to try again."""

import json
import os
import secrets
import time
from typing import Any
from urllib.parse import quote

import httpx2

from tokenline.errors import Overloaded, TokenlineError, Unavailable
from tokenline.protocol.events import error_of
from tokenline.runtime.setting_values import split_list
from tokenline.runtime.settings import URL_VARIABLE

# A live stream has keep-alives far more often than this.
TIMEOUT = httpx2.Timeout(30.0, connect=5.0, pool=None)
LIMITS = httpx2.Limits(max_connections=None)
TRANSIENT = (httpx2.TransportError, Unavailable, Overloaded)


def default_url() -> str:
    return os.environ.get(URL_VARIABLE) or "http://127.0.0.1:8000"


def key_headers(api_key: str | None) -> dict[str, str]:
    """The server's own setting may list several keys, of which any will do."""
    keys = split_list(api_key or os.environ.get("TOKENLINE_API_KEY"))
    return {"authorization": f"Bearer {keys[0]}"} if keys else {}


def request_path(request_id: str, ending: str = "") -> str:
    return f"/v1/requests/{quote(request_id, safe='')}{ending}"


def call_options(method: str, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
    if body is None:
        return {"method": method, "url": path}
    body = dict(body)
    # Every try carries the same key, so a submit that is repeated runs once.
    headers = {"idempotency-key": body.pop("idempotency_key", None) or secrets.token_hex(16)}
    return {"method": method, "url": path, "content": json.dumps(body), "headers": headers}


def content_of(response: httpx2.Response) -> dict[str, Any]:
    try:
        content: dict[str, Any] = response.json()
        if response.is_success:
            return content
        error = error_of(content)
    except (ValueError, LookupError, TypeError):
        kind = Unavailable if response.status_code in (502, 503, 504) else TokenlineError
        error = kind(f"{response.url} answered {response.status_code}, and not as Tokenline does.")
    raise error


class RetryPolicy:
    """Decides whether to try again after a failure, and how soon."""

    def __init__(self, seconds: float, url: str) -> None:
        self._seconds = seconds
        self._url = url
        self.reset()

    def reset(self) -> None:
        self._failing_since: float | None = None
        self._delay = 0.05

    def delay_after(self, error: Exception) -> float:
        now = time.monotonic()
        self._failing_since = self._failing_since or now
        if now - self._failing_since < self._seconds:
            self._delay = min(1.0, 2 * self._delay)
            return self._delay
        if isinstance(error, TokenlineError):
            raise error
        raise Unavailable(f"Cannot reach {self._url}: {str(error) or type(error).__name__}") from error
