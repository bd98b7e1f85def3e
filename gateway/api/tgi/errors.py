"""Errors as TGI gives them."""

from gateway.api.tgi.bodies import TGI_NAMES
from tokenline.errors import InvalidRequest, ModelNotFound, Overloaded, TokenlineError


def tgi_error_format(error: TokenlineError) -> tuple[dict[str, str], int]:
    if isinstance(error, InvalidRequest):
        message = f"Input validation error: {_message_with_tgi_name(error)}"
        status = 422 if error.status == 400 else error.status
        return {"error": message, "error_type": "validation"}, status
    if isinstance(error, ModelNotFound):
        return {"error": error.message, "error_type": "validation"}, error.status
    if isinstance(error, Overloaded):
        return {"error": error.message, "error_type": "overloaded"}, 429
    if error.status == 500:
        return {"error": error.message, "error_type": "generation"}, 424
    return {"error": error.message, "error_type": "incomplete_generation"}, error.status


def _message_with_tgi_name(error: InvalidRequest) -> str:
    """TGI's errors have no `param`, so the message has to name the field."""
    if not error.param:
        return error.message
    name = TGI_NAMES.get(error.param, error.param)
    message = error.message.replace(f"`{error.param}`", f"`{name}`")
    return message if name in message else f"`{name}`: {message}"
