"""The Responses API on logs that a test writes: failures, usage and bounds."""

import asyncio
import json
import random

import pytest

from gateway.api.responses import references
from gateway.api.responses.custom_input import CustomInputDecoder
from tests.gateway.replayed_logs import (
    ReplayedService,
    ReplayedSubscription,
    accepted,
    done,
    encode,
    finished_log,
    token,
)
from tests.support.responses_api import checked_events, checked_response
from tokenline import errors
from tokenline.protocol.events import error_event
from tokenline.schemas.limits import MAX_BODY_BYTES
from tokenline.schemas.native import NativeBody

# The gateway's locks belong to one event loop.
RUNNER = asyncio.Runner()


@pytest.fixture(scope="module", autouse=True)
def close_the_loop():
    with RUNNER:
        yield


def call(service, route="POST /v1/responses", **body):
    return RUNNER.run(service.call(route, {"input": "a", **body}))


def stream(service, route="POST /v1/responses"):
    return checked_events(call(service, route, stream=True).content.decode())


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (errors.RequestCrashed, "server_error"),
        (errors.DeadlineExceeded, "server_error"),
        (errors.ModelChanged, "server_error"),
        (errors.Overloaded, "rate_limit_exceeded"),
        (errors.ContextLengthExceeded, "invalid_prompt"),
    ],
)
def test_a_failure_has_one_of_the_sdks_codes(error, code):
    service = ReplayedService([accepted(), token(), error_event(error("Why").to_record()).encode()])
    last = stream(service)[-1]
    assert last["type"] == "response.failed"
    assert last["response"]["error"] == {"code": code, "message": "Why", "param": None, "type": error.code}
    assert checked_response(call(service, "GET /v1/responses/resp_r0").json()) == last["response"]


def test_a_cancelled_stream_is_valid():
    last = stream(ReplayedService([accepted(), token(), done(state="cancelled")]))[-1]
    assert (last["type"], last["response"]["status"]) == ("response.incomplete", "cancelled")


def test_a_broken_stream_resumes_after_its_error_events_number(monkeypatch):
    service = ReplayedService(finished_log(6), events_per_page=3)
    next_events = ReplayedSubscription.next_events

    async def fail_after_one_page(subscription):
        if service.num_events_read:
            raise errors.Unavailable("Redis is gone.")
        return await next_events(subscription)

    with monkeypatch.context() as patch:
        patch.setattr(ReplayedSubscription, "next_events", fail_after_one_page)
        *events, error = stream(service)
    assert (error["type"], error["code"]) == ("error", "unavailable")
    route = "GET /v1/responses/resp_r0?stream=true"
    rest = call(service, f"{route}&starting_after={error['sequence_number']}").frames()
    assert events + list(map(json.loads, rest)) == stream(service, route)


def test_usage_has_the_cached_tokens():
    last = json.loads(done())
    last["usage"]["prompt_tokens_details"] = {"cached_tokens": 2}
    response = checked_response(call(ReplayedService([accepted(), token(), encode(last)])).json())
    assert response["usage"]["input_tokens_details"]["cached_tokens"] == 2


def test_no_native_field_is_taken_for_a_misspelling():
    service = ReplayedService(finished_log(1))
    for name in NativeBody.model_fields:
        assert b"Did you mean" not in call(service, **{name: [[]]}).content, name


def refer(service, *request_ids):
    return call(service, input=[{"type": "item_reference", "id": f"msg_{name}_0"} for name in request_ids])


def test_a_response_is_read_once_however_often_it_is_referred_to():
    service = ReplayedService(finished_log(100), finished_log(1))
    call(service)
    service.num_events_read = 0
    assert refer(service, *["r0"] * 50).status == 200
    assert service.num_events_read < 110


def test_references_cannot_multiply_an_item_past_the_body_limit():
    service = ReplayedService(finished_log(1, text="a" * (MAX_BODY_BYTES // 4)))
    call(service)
    refusal = refer(service, *["r0"] * 1000)
    assert (refusal.status, refusal.json()["error"]["param"]) == (413, "input")


@pytest.mark.parametrize(
    ("limit", "value"), [("MAX_REFERENCED_RESPONSES", 1), ("MAX_REFERENCED_STATE_BYTES", 500)]
)
def test_references_read_only_so_much(monkeypatch, limit, value):
    monkeypatch.setattr(references, limit, value)
    service = ReplayedService(*[finished_log(1)] * 3)
    call(service), call(service)
    assert (refer(service, "r0").status, refer(service, "r0", "r1").status) == (200, 413)


def test_an_item_in_progress_cannot_be_referred_to():
    service = ReplayedService(finished_log(2))
    call(service)
    service.requests["r0"].events = [accepted(), token()]
    assert "not ended" in refer(service, "r0").json()["error"]["message"]


def decode_in_pieces(arguments, rng):
    decoder, text = CustomInputDecoder(), ""
    while arguments:
        size = rng.randint(1, 9)
        text += decoder.decode(arguments[:size])
        arguments = arguments[size:]
    return text + decoder.decode("", is_last=True)


def test_a_custom_tools_input_does_not_depend_on_where_its_arguments_are_cut():
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices('ab u"\\/\n\t\x01é😀}', k=rng.randint(0, 30)))
        arguments = json.dumps({"input": text}, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 2]))
        assert decode_in_pieces(arguments, rng) == text


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"patch": "a", "more": "b"}', "a"),
        ('{"input": "cut sho', "cut sho"),
        (r'{"input": "\d+ \ud83d"}', r"\d+ \ud83d"),
        ('{"input": 1}', '{"input": 1}'),
        ("plain " * 50, "plain " * 50),
    ],
)
def test_malformed_arguments_of_a_custom_tool_are_not_lost(arguments, text):
    assert {decode_in_pieces(arguments, random.Random(seed)) for seed in range(20)} == {text}
