"""Error responses. A dialect chooses the body and the status; the headers are the same for all."""

from collections.abc import Callable
from typing import Any

from fastapi import Response
from starlette.types import Scope

from gateway.error_counts import count_error, is_from_log
from gateway.http.writing import json_response
from tokenline.errors import Overloaded, TokenlineError
from tokenline.protocol.http_headers import FAILED_HEADER

# Gives an error's JSON body and HTTP status.
ErrorFormat = Callable[[TokenlineError], tuple[object, int]]

_SCOPE_KEY = "tokenline.error_format"


def openai_error_body(error: TokenlineError) -> dict[str, Any]:
    if error.status == 429:
        error_type = "rate_limit_error"
    elif error.status < 500:
        error_type = "invalid_request_error"
    else:
        error_type = "server_error"
    return {"error": vars(error.to_record()) | {"type": error_type}}


def openai_error_format(error: TokenlineError) -> tuple[object, int]:
    """Also that of the native routes, and of an error before routing in a call that no dialect claims."""
    return openai_error_body(error), error.status


def set_error_format(scope: Scope, error_format: ErrorFormat) -> None:
    """For the rest of this HTTP request."""
    scope[_SCOPE_KEY] = error_format


def format_error(scope: Scope, error: TokenlineError) -> tuple[object, int]:
    error_format: ErrorFormat = scope.get(_SCOPE_KEY, openai_error_format)
    return error_format(error)


def error_response(scope: Scope, error: TokenlineError, request_id: str | None = None) -> Response:
    body, status = format_error(scope, error)
    response = json_response(body, status, request_id)
    count_error(error)
    if is_from_log(error):
        response.headers[FAILED_HEADER] = "true"
    if error.status == 401:
        response.headers["www-authenticate"] = "Bearer"
    # Without this the OpenAI SDK retries every 5xx, also a request that will crash again.
    response.headers["x-should-retry"] = str(error.retryable).lower()
    if isinstance(error, Overloaded) or error.status == 503:
        response.headers["retry-after"] = "1"
    return response
