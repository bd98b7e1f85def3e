"""Decides how one call of an SDK goes on after each failure. The transports do the IO."""

import json
import re
import secrets
import ssl
import sys
import time
from dataclasses import dataclass, field
from typing import Any

from httpx2 import Request, Response

from tokenline.client.event_buffer import EventBuffer
from tokenline.client.retry import RetryPolicy
from tokenline.protocol.http_headers import FAILED_HEADER, SERVER_HEADER

# By method. A proxy may serve them under any prefix.
_RESUMABLE_PATHS = {
    "POST": re.compile(r"/v1/(chat/completions|completions|responses|messages)$"),
    "GET": re.compile(r"/v1/responses/[^/]+$"),
}
# What a proxy answers while its gateway restarts.
_PROXY_FAILURES = (502, 503, 504)
_LONG_TRY_SECONDS = 10
# These describe the bytes on the wire, and the SDK is given the decoded ones.
_FRAMING_HEADERS = ("content-encoding", "content-length", "transfer-encoding")


def http_library(request: Request) -> Any:
    """`httpx2`, or `httpx` for an older SDK. They are alike, but each takes only its own types."""
    packages = {base.__module__.partition(".")[0] for base in type(request).__mro__}
    return sys.modules["httpx" if "httpx" in packages else "httpx2"]


def is_resumable(request: Request) -> bool:
    pattern = _RESUMABLE_PATHS.get(request.method)
    return pattern is not None and pattern.search(request.url.path) is not None


def is_from_tokenline(response: Response) -> bool:
    return SERVER_HEADER in response.headers


def is_event_stream(response: Response) -> bool:
    return response.is_success and response.headers.get("content-type", "").startswith("text/event-stream")


@dataclass
class TransportState:
    """What the calls of one transport share."""

    patience: float
    is_closed: bool = False
    # The hosts that have answered, and not as Tokenline. Nothing is sent to them twice.
    other_servers: set[bytes] = field(default_factory=set)


class ResumableCall:
    def __init__(self, request: Request, transport: TransportState) -> None:
        self.http = http_library(request)
        self.events = EventBuffer()
        # Set once the SDK has a stream, after which it can be given no other response.
        self.is_streaming = False
        self.is_closed = False
        self._request = request
        self._transport = transport
        self._retry_policy = RetryPolicy(transport.patience, str(request.url))
        self._idempotency_key = request.headers.get("idempotency-key") or secrets.token_hex(16)
        self._try_started_at = 0.0

    def next_request(self) -> Request:
        if self._is_abandoned():
            raise self.http.CloseError("The stream or its client was closed.", request=self._request)
        self._try_started_at = time.monotonic()
        self.events.start_connection()
        first = self._request
        headers = first.headers.copy()
        headers["idempotency-key"] = self._idempotency_key
        if self.events.last_event_id:
            headers["last-event-id"] = self.events.last_event_id
        request: Request = self.http.Request(
            first.method, first.url, headers=headers, stream=first.stream, extensions=first.extensions
        )
        request.read()
        return request

    def must_read_body(self, response: Response) -> bool:
        """Takes each response's head. Another server's is left as it is, and so is a stream."""
        if is_from_tokenline(response):
            self._transport.other_servers.discard(self._request.url.netloc)
            return not is_event_stream(response)
        if response.is_success:
            self._transport.other_servers.add(self._request.url.netloc)
        return False

    def delay_after_response(self, response: Response) -> float | None:
        """The seconds until the next try, or None if there is to be none."""
        if FAILED_HEADER in response.headers:
            return None
        if is_from_tokenline(response):
            # A new request that is refused for lack of room is left to the SDK's own retries.
            is_transient = response.status_code == 503 or (response.status_code == 429 and self.is_streaming)
        else:
            is_transient = response.status_code in _PROXY_FAILURES
        return self._next_delay() if is_transient else None

    def delay_after_error(self, error: Exception) -> float:
        """The seconds until the next try. Raises if there is to be none."""
        http = self.http
        # A proxy may compress the stream, which then cannot be decoded to its end.
        was_cut = isinstance(
            error, (http.ReadError, http.WriteError, http.RemoteProtocolError, http.DecodingError)
        )
        is_unreachable = isinstance(error, http.ConnectError | http.ConnectTimeout | http.ProxyError)
        if not self.is_streaming and _is_untrusted_certificate(error):
            raise error
        # A stream has keep-alives, so silence is a dead connection. Before it, a timeout is the user's.
        went_silent = self.is_streaming and isinstance(error, http.TimeoutException)
        if self._is_abandoned() or not (was_cut or is_unreachable or went_silent):
            raise error
        lasted_long = time.monotonic() - self._try_started_at > max(
            self._transport.patience, _LONG_TRY_SECONDS
        )
        if was_cut and lasted_long and not self.is_streaming:
            # A reply that is not streamed gives no other sign of life than a connection that lasts.
            self._retry_policy.reset()
        if (delay := self._next_delay()) is not None:
            return delay
        if self.is_streaming:
            raise self._failure(str(error) or type(error).__name__) from error
        raise error

    def feed(self, chunk: bytes) -> bytes:
        """Gives what the SDK may now see of the stream."""
        num_signs_of_life = self.events.num_signs_of_life
        whole_events = self.events.feed(chunk)
        if self.events.num_signs_of_life > num_signs_of_life:
            self._retry_policy.reset()
        return whole_events

    def early_end(self) -> Exception:
        """For a stream that closed cleanly before its last event."""
        gateway_error = self.events.gateway_error
        cause = _error_message(gateway_error) if gateway_error else "The stream closed before its last event."
        error: Exception = self.http.RemoteProtocolError(cause)
        return error

    def check_resumed(self, response: Response) -> None:
        """Takes the last response to a reconnection."""
        if not is_from_tokenline(response):
            raise self._failure(f"The answer was {response.status_code}, and not Tokenline's.")
        if not is_event_stream(response):
            raise self._failure(f"The answer was {response.status_code}: {_error_message(response.content)}")

    def decoded_response(self, response: Response, stream: object) -> Response:
        headers = [item for item in response.headers.multi_items() if item[0] not in _FRAMING_HEADERS]
        # Without the connection, which may be replaced.
        extensions = {name: value for name, value in response.extensions.items() if name != "network_stream"}
        decoded: Response = self.http.Response(
            response.status_code, headers=headers, stream=stream, extensions=extensions
        )
        return decoded

    def _next_delay(self) -> float | None:
        is_other_server = not self.is_streaming and self._request.url.netloc in self._transport.other_servers
        return None if is_other_server else self._retry_policy.next_delay()

    def _is_abandoned(self) -> bool:
        return self.is_closed or self._transport.is_closed

    def _failure(self, cause: str) -> Exception:
        place = f"after event {self.events.last_event_id}" if self.events.last_event_id else "at its start"
        message = f"The stream broke {place}, and could not be resumed. {cause}"
        error: Exception = self.http.ReadError(message, request=self._request)
        return error


def _is_untrusted_certificate(error: BaseException | None) -> bool:
    """Waiting does not mend that."""
    while error is not None and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error is not None


def _error_message(body: bytes) -> str:
    """Every dialect of the SDKs has it in the same place."""
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return body[:200].decode(errors="replace")
