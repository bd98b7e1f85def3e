"""The resuming transports, against streams that were recorded from a real gateway."""

import asyncio
import gzip
import json
import re
import ssl
from functools import cache

import anthropic
import httpx2
import openai
import pytest

from gateway.api.anthropic.renderers import MessageStreamRenderer
from gateway.api.openai.renderers import ChatRenderer
from gateway.api.responses.renderer import ResponseRenderer
from tests.support.sdk_calls import ROUTES, SCRIPT, Sdk
from tokenline import AsyncResumingTransport, ResumingTransport
from tokenline.client import retry
from tokenline.errors import Unavailable

URL = "http://gateway"
SSE = {"content-type": "text/event-stream"}
OURS = {"x-tokenline": "true"}
RESET = httpx2.ReadError("reset")

both_modes = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
every_route = pytest.mark.parametrize("route", ROUTES)


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_DELAY_SECONDS", 0)


@pytest.fixture(scope="module")
def recorded(scripted_server):
    @cache
    def record(route):
        scripted_server.script(SCRIPT)
        path, _, fields = ROUTES[route]
        content = scripted_server.http.post(path, json=fields | {"stream": True}).content
        return content.replace(b": keep-alive\n", b"")

    return record


class Body(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    """Its parts are bytes to send, or an error to raise."""

    def __init__(self, *parts):
        self.parts = parts
        self.is_closed = False

    def __iter__(self):
        for part in self.parts:
            if isinstance(part, Exception):
                raise part
            yield part

    async def __aiter__(self):
        for part in self:
            yield part

    def close(self):
        self.is_closed = True

    async def aclose(self):
        self.close()


class Replay(httpx2.MockTransport):
    """Each try meets the next of `faults`, which is given the rest of the stream. Then it is served."""

    def __init__(self, stream, *faults):
        super().__init__(self._answer)
        self.faults = list(faults)
        self.requests = []
        self.bodies = []
        self._stream = stream

    def _answer(self, request):
        self.requests.append(request)
        start = 0
        if event_id := request.headers.get("last-event-id"):
            start = self._stream.index(b"\n\n", self._stream.index(f"id: {event_id}\n".encode())) + 2
        response = (self.faults.pop(0) if self.faults else sse)(self._stream[start:])
        self.bodies.append(response.stream)
        return response


def sse(*parts, headers=OURS):
    return httpx2.Response(200, headers=SSE | headers, stream=Body(*parts))


def cut(size, *ending):
    return lambda rest: sse(rest[:size], *ending)


def status(code, headers=OURS):
    body = json.dumps({"error": {"message": f"Refused with {code}."}}).encode()
    return lambda rest: httpx2.Response(code, headers=headers, stream=Body(body))


def unreachable(rest):
    raise httpx2.ConnectError("Connection refused")


def read(route, is_async, replay, patience=60):
    with Sdk(route, URL, is_async, replay, patience) as sdk:
        return sdk.read(stream=True)


@both_modes
@every_route
@pytest.mark.parametrize("step", [53, pytest.param(1, marks=pytest.mark.slow)])
def test_a_stream_is_the_same_bytes_after_a_cut_at_any_byte(recorded, route, is_async, step, monkeypatch):
    whole = recorded(route)
    request = httpx2.Request("POST", URL + ROUTES[route].path, content=b"{}")
    monkeypatch.setattr("time.sleep", lambda seconds: None)

    async def check_every_cut():
        for size in range(0, len(whole), step):
            # By turns, a reset and a clean end.
            replay = Replay(
                whole, cut(size, httpx2.ReadError("reset")) if (size + is_async) % 2 else cut(size)
            )
            if is_async:
                content = await (await AsyncResumingTransport(replay).handle_async_request(request)).aread()
            else:
                content = ResumingTransport(replay).handle_request(request).read()
            assert content == whole, size
            first, second = replay.requests
            assert first.headers["idempotency-key"] == second.headers["idempotency-key"]
            assert second.content == b"{}" and all(body.is_closed for body in replay.bodies)

    asyncio.run(check_every_cut())


@both_modes
@every_route
def test_an_sdk_sees_nothing_of_a_restart(recorded, route, is_async):
    whole = recorded(route)
    renderer = {
        "messages": MessageStreamRenderer("id", "model", 1),
        "responses": ResponseRenderer("id", {"tools": []}),
    }.get(route, ChatRenderer("id", "model", False))
    error_frame = renderer.error_frame(Unavailable("This gateway is stopping.")).serialize().encode()
    first_event_end = re.search(rb"id: .*?\n\n", whole, re.DOTALL).end()
    faults = [
        *(unreachable, status(502, {}), status(503)),
        cut(first_event_end, b": keep-alive\n", error_frame),
        *(unreachable, status(503), status(502, {}), status(504, {}), status(429)),
        cut(700, httpx2.ReadTimeout("silent")),
        lambda rest: sse(gzip.compress(rest[:500])[:-9], headers=OURS | {"content-encoding": "gzip"}),
        lambda rest: sse(*(rest[index : index + 1] for index in range(len(rest))), RESET),
    ]
    replay = Replay(whole, *faults)
    assert read(route, is_async, replay) == read(route, is_async, Replay(whole))
    assert len(replay.requests) == len(faults) and all(body.is_closed for body in replay.bodies)


@both_modes
@every_route
def test_a_logged_failure_reaches_the_sdk_and_is_not_retried(scripted_server, route, is_async):
    with scripted_server.steps.held(), Sdk(route, scripted_server.url, is_async, patience=0) as sdk:
        stream = sdk.create(stream=True)
        scripted_server.client.cancel(stream.response.headers["x-request-id"])
        if route == "responses":
            assert list(sdk.events(stream))[-1]["type"] == "response.incomplete"
        else:
            with pytest.raises((openai.APIError, anthropic.APIError), match="was cancelled"):
                list(sdk.events(stream))


def test_only_a_logged_failure_is_marked_as_the_requests_end(scripted_server):
    def is_marked(**fields):
        response = scripted_server.http.post("/v1/completions", json={"prompt": "Hi"} | fields)
        assert response.status_code == 400
        return "x-tokenline-failed" in response.headers

    # The gateway finds the first mistake, and a tokenizer the second.
    assert (is_marked(n=0), is_marked(guided_regex="(")) == (False, True)


@both_modes
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (unreachable, "Connection refused"),
        (status(404), "404: Refused with 404"),
        (status(503), "503: Refused with 503"),
        (status(502, {}), "502, and not Tokenline's"),
        (lambda rest: sse(rest, headers={}), "200, and not Tokenline's"),
        (cut(0), "closed before its last event"),
        (cut(0, b'event: error\ndata: {"error": {"message": "No room."}}\n\n'), "No room"),
    ],
)
def test_giving_up_names_the_place_and_the_cause(recorded, is_async, fault, cause):
    replay = Replay(recorded("messages"), cut(1000, RESET), *[fault] * 100_000)
    with pytest.raises((httpx2.ReadError, anthropic.APIConnectionError)) as raised:
        read("messages", is_async, replay, patience=0.02)
    assert re.search(rf"broke after event \w+:\d+.*{cause}", f"{raised.value} {raised.value.__cause__}")
    assert all(body.is_closed for body in replay.bodies)


def test_each_event_renews_the_patience(recorded, monkeypatch):
    clock = iter(range(0, 10**9, 40))
    monkeypatch.setattr(retry, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    whole = recorded("chat")
    replay = Replay(whole, *[cut(600, RESET)] * 100)
    assert read("chat", False, replay) == read("chat", False, Replay(whole))
    assert len(replay.requests) > 5


def timed_out(rest):
    raise httpx2.ReadTimeout("slow")


def untrusted(rest):
    raise httpx2.ConnectError("Bad certificate") from ssl.SSLCertVerificationError()


@both_modes
@pytest.mark.parametrize(
    ("fault", "error_type"),
    [
        (status(400), openai.BadRequestError),
        (status(429), openai.RateLimitError),
        (status(504), openai.InternalServerError),
        (status(503, OURS | {"x-tokenline-failed": "true"}), openai.InternalServerError),
        (timed_out, openai.APITimeoutError),
        (untrusted, openai.APIConnectionError),
    ],
)
def test_a_refusal_or_the_users_timeout_goes_to_the_sdk_at_once(is_async, fault, error_type):
    replay = Replay(b"", fault)
    with pytest.raises(error_type):
        read("chat", is_async, replay)
    assert len(replay.requests) == 1


@both_modes
def test_a_server_that_never_answers_is_a_connection_error(is_async):
    with pytest.raises(openai.APIConnectionError):
        read("chat", is_async, Replay(b"", *[unreachable] * 100_000), patience=0.02)


@both_modes
def test_another_servers_replies_pass_through(recorded, is_async):
    without_ids = re.sub(rb"(?m)^id: .*\n", b"", recorded("chat"))
    expected = read("chat", is_async, Replay(recorded("chat")))
    replay = Replay(b"", lambda rest: sse(without_ids, headers={}), status(503, {}), unreachable)
    with Sdk("chat", URL, is_async, replay) as sdk:
        assert sdk.read(stream=True) == expected
        with pytest.raises(openai.InternalServerError, match="Refused with 503"):
            sdk.read(stream=True)
        with pytest.raises(openai.APIConnectionError):
            sdk.read(stream=True)
    assert len(replay.requests) == 3


def test_other_routes_are_sent_once_and_as_they_are():
    replay = Replay(b"", status(503))
    with httpx2.Client(transport=ResumingTransport(replay)) as http:
        assert http.post(f"{URL}/v1/files").status_code == 503
    assert "idempotency-key" not in replay.requests[0].headers


@both_modes
def test_closing_a_stream_closes_its_connection(recorded, is_async):
    replay = Replay(recorded("chat"), cut(0, RESET), cut(1000, RESET))
    with Sdk("chat", URL, is_async, replay) as sdk:
        stream = sdk.create(stream=True)
        next(sdk.events(stream))
        sdk.wait(stream.close())
        assert [body.is_closed for body in replay.bodies] == [True, True]


def test_a_closed_client_does_not_reconnect(recorded):
    replay = Replay(recorded("chat"), cut(1000, RESET))
    with Sdk("chat", URL, False, replay) as sdk:
        stream = sdk.create(stream=True)
    with pytest.raises((httpx2.ReadError, openai.APIConnectionError)):
        list(stream)
    assert len(replay.requests) == 1
