"""Tells a server's own faults from its refusals of bad input, wherever a dialect reports them."""

import json
from contextlib import contextmanager

from tests.support.metrics import growth, scrape
from tests.support.waiting import wait_until
from tokenline.schemas.limits import MAX_BODY_BYTES

_CALLERS_ERRORS = {
    "invalid_request",
    "unsupported_parameter",
    "context_length_exceeded",
    "request_mismatch",
    "request_too_large",
    "not_found",
    "model_not_found",
    "deadline_exceeded",
}
# TGI's 424 is a failed generation, so not every 4xx is a refusal.
_REFUSALS = {400, 404, 405, 422}
_DEADLINE_MESSAGE = "`timeout`"


def is_stream(response):
    return response.headers.get("content-type", "").startswith("text/event-stream")


def assert_no_fault(response, body):
    """A request is served or refused. If its body has a `timeout`, it may also run out of time."""
    may_time_out = isinstance(body, dict) and body.get("timeout") is not None
    if response.status_code == 504:
        assert may_time_out and response.json()["error"]["code"] == "deadline_exceeded", (body, response.text)
    elif response.status_code == 413:
        assert len(json.dumps(body)) > MAX_BODY_BYTES, (body, response.text)
    elif response.status_code >= 300:
        assert response.status_code in _REFUSALS, (body, response.status_code, response.text)
    elif is_stream(response):
        for error in _errors_in_stream(response.text):
            assert may_time_out and _DEADLINE_MESSAGE in json.dumps(error), (body, error)


def _errors_in_stream(text):
    lines = [line.removeprefix("data: ") for line in text.splitlines() if line.startswith("data: ")]
    assert lines, "the stream is empty"
    events = [json.loads(line) for line in lines if line != "[DONE]"]
    return [
        event for event in events if event.get("error") or event.get("type") in ("error", "response.failed")
    ]


@contextmanager
def no_faults(server):
    """Also covers what no response shows, such as a request that fails after its 202."""
    log_length, before = len(server.log), scrape(server)
    yield
    wait_until(lambda: scrape(server)["backlog_requests"] == 0, what="every request to end")
    counted = [name for name, amount in growth(server, before).items() if amount]
    codes = {name.removeprefix("errors_total:") for name in counted if name.startswith("errors_total:")}
    assert "invalid_request" in codes and codes <= _CALLERS_ERRORS, codes
    assert "recoveries_total" not in counted
    log = server.log[log_length:]
    assert "Traceback" not in log and "Dropped" not in log
