"""Streams completions and notes when each chunk comes.

This uses http.client, which takes far less of the cores under test than an async client does.
"""

import json
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http import client
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from tokenline.client.calls import auth_headers
from tokenline.errors import InvalidRequest, TokenlineError, Unavailable

_TIMEOUT_SECONDS = 1800


class Timing(NamedTuple):
    sent: float
    chunks: list[float]


class Endpoint:
    def __init__(self, url: str, api_key: str | None) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self._parts = urlsplit(self.url)
        if self._parts.scheme not in ("http", "https") or not self._parts.hostname:
            raise InvalidRequest(f"--url must be like http://HOST:PORT, not {url!r}.")
        self._headers = {"content-type": "application/json"} | auth_headers(api_key)

    def first_model(self) -> str:
        with self._call("/v1/models") as response:
            return str(json.load(response)["data"][0]["id"])

    def complete(self, body: dict[str, Any]) -> Timing:
        timing = Timing(sent=time.perf_counter(), chunks=[])
        tokens = None
        streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
        with self._call("/v1/completions", streamed) as response:
            for line in response:
                if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                    continue
                chunk = json.loads(line[5:])
                if "error" in chunk:
                    raise TokenlineError(f"A stream from {self.url} failed: {chunk['error']}")
                if chunk.get("choices"):
                    timing.chunks.append(time.perf_counter())
                if chunk.get("usage"):
                    tokens = chunk["usage"]["completion_tokens"]
        if tokens != body["max_tokens"] or not timing.chunks:
            raise TokenlineError(
                f"Asked {self.url} for {body['max_tokens']} tokens, and its usage says {tokens}. "
                "The server must honour `ignore_eos` and `include_usage`."
            )
        return timing

    @contextmanager
    def _call(self, route: str, body: dict[str, Any] | None = None) -> Iterator[client.HTTPResponse]:
        connection_type = client.HTTPSConnection if self._parts.scheme == "https" else client.HTTPConnection
        try:
            with closing(connection_type(self._parts.netloc, timeout=_TIMEOUT_SECONDS)) as connection:
                method = "POST" if body else "GET"
                content = json.dumps(body).encode() if body else None
                connection.request(method, self._parts.path + route, content, self._headers)
                response = connection.getresponse()
                if response.status != 200:
                    detail = response.read(500).decode(errors="replace")
                    raise TokenlineError(f"{self.url}{route} answered {response.status}: {detail}")
                yield response
        except (OSError, client.HTTPException) as error:
            raise Unavailable(f"Cannot reach {self.url}: {error}") from error
        except (ValueError, LookupError, TypeError) as error:
            raise TokenlineError(f"{self.url}{route} does not answer as OpenAI's does: {error!r}") from error
