"""Errors in Anthropic's shape."""

from typing import Any

from tokenline.errors import ContextLengthExceeded, TokenlineError

_TYPES_BY_STATUS = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def anthropic_error_body(error: TokenlineError) -> dict[str, Any]:
    """It also has Tokenline's `code`, `param` and `retryable`."""
    is_client_error = error.status < 500 and not error.retryable
    error_type = _TYPES_BY_STATUS.get(
        error.status, "invalid_request_error" if is_client_error else "api_error"
    )
    fields = {"type": error_type} | vars(error.to_record())
    if isinstance(error, ContextLengthExceeded):
        # Clients look for these words, and then shorten the conversation.
        fields["message"] = f"prompt is too long: {error.message}"
    if error.param == "thread":
        # The SDK's tool runner asks for a thread, and goes on without one only after this code.
        fields["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": fields}


def anthropic_error_format(error: TokenlineError) -> tuple[object, int]:
    return anthropic_error_body(error), error.status
