"""The errors that Tokenline reports. Each survives pickle, copy and msgpack whole."""

from dataclasses import dataclass
from typing import Any, ClassVar


@dataclass(frozen=True)
class ErrorRecord:
    """An error as plain data, for messages and events."""

    code: str
    message: str
    param: str | None = None
    retryable: bool = False

    def to_error(self) -> "TokenlineError":
        error = _BY_CODE.get(self.code, TokenlineError)(self.message, self.param, self.retryable)
        # A newer server may send a code that this release does not know.
        error.code = self.code
        return error


_BY_CODE: dict[str, type["TokenlineError"]] = {}


class TokenlineError(Exception):
    """`param` names the request field at fault; `retryable` says whether trying again can help."""

    code: str = "internal_error"
    status: ClassVar[int] = 500
    retryable: bool = False

    def __init__(self, message: str, param: str | None = None, retryable: bool | None = None) -> None:
        # Pickle and copy rebuild an exception from `args`, then restore its attributes.
        super().__init__(message)
        self.message = message
        self.param = param
        if retryable is not None:
            self.retryable = retryable

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _BY_CODE.setdefault(cls.code, cls)

    def to_record(self) -> ErrorRecord:
        return ErrorRecord(self.code, self.message, self.param, self.retryable)


class InvalidRequest(TokenlineError):
    """The request is malformed, or a value is out of range."""

    code = "invalid_request"
    status = 400


class UnsupportedParameter(InvalidRequest):
    """The request asks for something that this server does not do."""

    code = "unsupported_parameter"


class ContextLengthExceeded(InvalidRequest):
    """The prompt and its reply do not fit the model's context or the cache."""

    code = "context_length_exceeded"


class RequestTooLarge(InvalidRequest):
    """The body is over the size limit."""

    code = "request_too_large"
    status = 413


class RequestMismatch(InvalidRequest):
    """An Idempotency-Key or Last-Event-ID came with a different body than the first time."""

    code = "request_mismatch"
    status = 422


class Unauthorized(TokenlineError):
    """The API key is missing or wrong."""

    code = "unauthorized"
    status = 401


class NotFound(TokenlineError):
    """No such request or route. An expired request is unknown too."""

    code = "not_found"
    status = 404


class ModelNotFound(NotFound):
    """The request names a model or an adapter that is not served."""

    code = "model_not_found"


class Conflict(TokenlineError):
    """A change to the models cannot be made as things stand."""

    code = "conflict"
    status = 409


class ModelLoadFailed(InvalidRequest):
    """A model or an adapter could not be loaded, and nothing has changed."""

    code = "model_load_failed"


class RequestLost(TokenlineError):
    """The request's record vanished from Redis while a client was reading it."""

    code = "request_lost"
    status = 410
    retryable = True


class Overloaded(TokenlineError):
    """The queue or Redis's memory budget is full, or the API key has too many unfinished requests."""

    code = "overloaded"
    status = 429
    retryable = True


class Cancelled(TokenlineError):
    """The request was cancelled, in a dialect that has no other way to say so."""

    code = "cancelled"
    status = 499


class GenerationFailed(TokenlineError):
    """The model gave logits from which no token can be sampled."""

    code = "generation_failed"


class RequestCrashed(TokenlineError):
    """The request crashed a process even when it ran in isolation."""

    code = "request_crashed"


class ModelChanged(TokenlineError):
    """The request began on other weights or another tokenizer than the server has now."""

    code = "model_changed"
    status = 410
    retryable = True


class Unavailable(TokenlineError):
    """Redis, a stage or the server itself cannot be reached."""

    code = "unavailable"
    status = 503
    retryable = True


class StorageExhausted(TokenlineError):
    """The request's log outgrew the room that was left in Redis."""

    code = "storage_exhausted"
    status = 507


class DeadlineExceeded(TokenlineError):
    """The request's `timeout` passed."""

    code = "deadline_exceeded"
    status = 504


class StartupError(TokenlineError):
    """A process cannot start as configured, and restarting it would not help."""

    code = "startup_error"


class NotEnoughMemory(StartupError):
    """A model does not fit beside what is running."""

    code = "not_enough_memory"
