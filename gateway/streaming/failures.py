"""The error that a logged event stands for, if the request did not complete."""

from gateway.error_counts import mark_counted
from tokenline.errors import Cancelled, TokenlineError
from tokenline.protocol.events import Event, error_of


def failure_of(event: Event) -> TokenlineError | None:
    if event["type"] == "error":
        error = error_of(event)
        mark_counted(error)
        return error
    if event["type"] == "done" and event["state"] == "cancelled":
        return Cancelled("The request was cancelled.")
    return None


def raise_if_failed(event: Event) -> None:
    if error := failure_of(event):
        raise error
