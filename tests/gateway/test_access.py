"""Keys, CORS, logs and spans, on one server that has all of them on."""

import json
import os
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import openai
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from tritonclient.utils import InferenceServerException

from tests.support import triton
from tests.support.anthropic_api import anthropic_sdk
from tests.support.metrics import wait_for_worker_counters
from tests.support.openai_api import sdk
from tests.support.processes import Stages, ToyServer, free_port, tokenline
from tests.support.programs import program, require
from tests.support.request_records import active_request, state_of
from tests.support.waiting import wait_until
from tokenline import Client, errors

ONE, TWO, THREE = "key-number-one", "key-number-two", "key-number-three"
ORIGIN = "https://app.example"
BODY = {"prompt": "Hi", "max_tokens": 5}
OPEN_PATHS = [
    "/health",
    "/health/live",
    "/v2/health/live",
    "/v2/health/ready",
    "/metrics",
    "/",
    "/page/chat.js",
]


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def collector():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            sent = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
            if self.path != "/v1/traces":
                return self.send_error(404)
            for resource in sent.resource_spans:
                for scope in resource.scope_spans:
                    listener.spans += scope.spans
            self.send_response(200)
            self.end_headers()

        def log_message(self, *details):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        listener.spans = []
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        yield listener
        listener.shutdown()


@pytest.fixture(scope="module")
def guarded(tmp_path_factory, collector):
    settings = {
        "api_key": f"{ONE},{TWO}, {THREE}",
        "max_key_requests": 2,
        "cors_allow_origin": ORIGIN,
        "log_format": "json",
        "log_level": "debug",
        "grpc_port": free_port(),
        "pause_after": 1,
        "otlp_endpoint": f"http://127.0.0.1:{collector.server_port}",
    }
    with ToyServer(tmp_path_factory.mktemp("guarded"), **settings) as server:
        yield server


@pytest.mark.parametrize(
    "headers",
    [{}, bearer("wrong"), {"authorization": "Bearer"}, {"authorization": ONE}, bearer(f"{ONE},{TWO}")],
    ids=["none", "wrong", "empty", "no scheme", "two"],
)
def test_every_route_needs_a_key_but_health_metrics_and_the_page(guarded, headers):
    paths = guarded.http.get("/openapi.json", headers=bearer(TWO)).json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    assert len(routes) > 30
    undescribed = ["/", "/page/chat.js", "/openapi.json", "/page/../v1/status", "/health/"]
    routes += [("get", path) for path in undescribed]
    statuses = {route: guarded.http.request(*route, headers=headers).status_code for route in routes}
    admitted = {route: status for route, status in statuses.items() if status != 401}
    assert admitted == {("get", path): 200 for path in OPEN_PATHS}


def test_clients_send_their_key_and_name_a_refusal(guarded):
    with pytest.raises(openai.AuthenticationError):
        sdk(guarded, "wrong").models.list()
    assert sdk(guarded, THREE).models.list().data
    with pytest.raises(errors.Unauthorized):
        Client(guarded.url).status()
    assert "needs an API key" in tokenline("status", "--url", guarded.url).stderr
    assert tokenline("status", "--url", guarded.url, "--api-key", TWO).returncode == 0


def test_x_api_key_is_the_same_key_as_a_bearer_token(guarded):
    request_id = guarded.http.post("/v1/completions", json=BODY, headers=bearer(ONE)).headers["x-request-id"]
    path = f"/v1/requests/{request_id}"
    assert guarded.http.get(path, headers={"x-api-key": ONE}).status_code == 200
    assert guarded.http.get(path, headers={"x-api-key": TWO}).status_code == 404
    assert guarded.http.get(path, headers={"x-api-key": "wrong"}).status_code == 401
    assert guarded.http.get(path, headers={"x-api-key": ONE} | bearer("for elsewhere")).status_code == 200
    assert guarded.http.get(path, headers={"x-api-key": "for elsewhere"} | bearer(ONE)).status_code == 200


def test_anthropics_sdk_sends_its_key_and_reads_a_refusal(guarded):
    body = {"model": guarded.model, "max_tokens": 2, "messages": [{"role": "user", "content": "Hi"}]}
    stranger = anthropic_sdk(guarded, "wrong")
    for call in (partial(stranger.messages.create, **body), stranger.models.list):
        with pytest.raises(anthropic.AuthenticationError) as raised:
            call()
        assert (raised.value.body["type"], raised.value.body["error"]["type"]) == (
            "error",
            "authentication_error",
        )
    messages = anthropic_sdk(guarded, THREE).messages
    with guarded.steps.held():
        streams = [messages.create(**body, stream=True) for _ in range(2)]
        with pytest.raises(anthropic.RateLimitError) as raised:
            messages.create(**body)
    assert raised.value.body["error"]["type"] == "rate_limit_error"
    assert [list(stream)[-1].type for stream in streams] == ["message_stop"] * 2


def test_grpc_needs_a_key_but_for_health(guarded):
    inputs = triton.tensors(text_input="Hi", max_tokens=2)
    with triton.connect(guarded) as client:
        assert client.is_server_live() and client.is_server_ready()
        for call in (client.get_server_metadata, lambda: client.infer("ensemble", inputs)):
            with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
                call()
        assert "UNAUTHENTICATED" in triton.open_stream(client).get(timeout=60).status()
        assert client.infer("ensemble", inputs, headers=bearer(ONE)).as_numpy("text_output").size == 1


def test_a_key_reaches_only_its_own_requests(guarded):
    one, two = Client(guarded.url, api_key=ONE), Client(guarded.url, api_key=TWO)
    body = BODY | {"background": True}
    question = {"input": "Hi", "max_output_tokens": 2}
    response_id = guarded.http.post("/v1/responses", json=question, headers=bearer(ONE)).json()["id"]
    follow_up = question | {"previous_response_id": response_id, "background": True}
    with guarded.steps.held():
        request_id = one.submit(**body, idempotency_key="same")
        calls = [
            ("GET", f"/v1/requests/{request_id}", None, {}),
            ("POST", "/v1/requests", body, {"last-event-id": f"{request_id}:1"}),
            ("POST", f"/v1/requests/{request_id}/cancel", None, {}),
            ("GET", f"/v1/requests/{request_id}/events", None, {}),
            ("DELETE", f"/v1/requests/{request_id}", None, {}),
            ("GET", f"/v1/responses/{response_id}", None, {}),
            ("POST", "/v1/responses", follow_up, {}),
            ("DELETE", f"/v1/responses/{response_id}", None, {}),
        ]

        def statuses(key):
            for method, path, content, headers in calls:
                headers = headers | bearer(key)
                with guarded.http.stream(method, path, json=content, headers=headers) as response:
                    yield response.status_code

        assert list(statuses(TWO)) == [404] * len(calls)
        other_id = two.submit(**body, idempotency_key="same")
        assert other_id != request_id and two.cancel(other_id)["state"] == "cancelled"
        assert one.get(request_id)["state"] in ("queued", "running")
        # So it was the key that they were refused for.
        assert list(statuses(ONE)) == [200, 202, 200, 200, 200, 200, 200, 200]
    wait_until(lambda: not guarded.redis.keys("tokenline:tenant:*"))


def test_a_triton_stop_reaches_only_its_own_keys_call(guarded):
    inputs = triton.tensors(input_ids=[5], request_output_len=20, streaming=True)
    stop = triton.tensors(input_ids=[5], stop=True)
    with triton.connect(guarded) as client, triton.connect(guarded) as stopper, guarded.steps.held():
        results = triton.open_stream(client, bearer(ONE))
        client.async_stream_infer("tensorrt_llm", inputs, request_id="7")
        guarded.steps.allow(1)
        assert not triton.is_final(results.get(timeout=60))
        request_id = active_request(guarded)

        stopper.infer("tensorrt_llm", stop, request_id="7", headers=bearer(TWO))
        assert state_of(guarded, request_id) == "running"
        guarded.steps.allow(1)
        assert not triton.is_final(results.get(timeout=60))

        stopper.infer("tensorrt_llm", stop, request_id="7", headers=bearer(ONE))
        assert state_of(guarded, request_id) == "cancelled"
        assert triton.is_final(results.get(timeout=60))


def test_a_key_shares_cached_prefixes_only_with_itself(guarded):
    prompt = list(range(100, 165))

    def count(name):
        return guarded.stages("worker")[0][name]

    def cache_hits_of_both_keys():
        admitted, cached = count("admitted_tokens"), count("cached_tokens")
        for key in (ONE, TWO):
            Client(guarded.url, api_key=key).generate(prompt=prompt, max_tokens=1)
        wait_until(lambda: count("admitted_tokens") >= admitted + 2 * len(prompt))
        return count("cached_tokens") - cached

    wait_for_worker_counters(guarded)
    assert cache_hits_of_both_keys() == 0
    assert cache_hits_of_both_keys() == 2 * 64


def test_one_key_cannot_fill_the_queue_and_paused_requests_do_not_count(guarded):
    busy = Client(guarded.url, patience=0, api_key=THREE)
    with guarded.steps.held():
        background = busy.submit(**BODY, background=True)
        interactive = busy.submit(**BODY)
        # A reader keeps it from pausing.
        with guarded.http.stream("GET", f"/v1/requests/{interactive}/events", headers=bearer(THREE)):
            with pytest.raises(errors.Overloaded, match=r"2 unfinished requests \(--max-key-requests"):
                busy.submit(**BODY)
            of_another_key = guarded.client.submit(**BODY, background=True)
        wait_until(lambda: state_of(guarded, interactive) == "paused")
        admitted = busy.submit(**BODY, background=True)
        for request_id in (background, interactive):
            busy.cancel(request_id)
    assert list(busy.events(admitted))[-1]["state"] == "completed"
    assert list(guarded.client.events(of_another_key))[-1]["state"] == "completed"
    assert not guarded.redis.keys("tokenline:tenant:*")


def test_cors_is_only_for_the_origins_named(guarded, app):
    def allows(http, origin):
        headers = {
            "origin": origin,
            "access-control-request-method": "POST",
            "access-control-request-headers": "authorization, last-event-id",
        }
        response = http.request("OPTIONS", "/v1/completions", headers=headers)
        return response.is_success and response.headers.get("access-control-allow-origin") in (origin, "*")

    assert allows(guarded.http, ORIGIN) and not allows(guarded.http, "https://other.example")
    assert not allows(app, ORIGIN)
    response = app.request("GET", "/health/live", headers={"origin": ORIGIN})
    assert response.status_code == 200 and "access-control-allow-origin" not in response.headers


def test_logs_name_the_request_and_hold_no_prompt_or_key(guarded):
    def stages_that_logged(request_id):
        *whole_lines, _ = guarded.log.split("\n")
        lines = map(json.loads, whole_lines)
        return {line["stage"] for line in lines if line.get("request_id") == request_id}

    request_id = guarded.client.generate(prompt="swordfish", max_tokens=2)["id"]
    assert guarded.http.get("/swordfish", headers=bearer("swordfish")).status_code == 401
    for body in ({"prompt": "swordfish " * 5000}, {"prompt": "a", "guided_regex": "(swordfish"}):
        response = guarded.http.post("/v1/completions?swordfish", json=body, headers=bearer(ONE))
        assert response.status_code == 400
    wait_until(lambda: guarded.log.count("POST /v1/completions 400") > 1)
    wait_until(lambda: stages_that_logged(request_id) == {"gateway", "tokenizer", "worker", "detokenizer"})
    assert "swordfish" not in guarded.log and "key-number" not in guarded.log
    records = [guarded.redis.hgetall(key) for key in guarded.redis.keys("tokenline:request:*")]
    assert records and "key-number" not in str(records)


def traced(collector, call):
    """The spans of a call that is given a traceparent, once there is one from every stage."""
    trace, parent = os.urandom(16).hex(), "cd" * 8
    result = call(headers=bearer(ONE) | {"traceparent": f"00-{trace}-{parent}-01"})

    def spans():
        found = {span.name: span for span in collector.spans if span.trace_id.hex() == trace}
        return found if found.keys() == {"request", "tokenize", "queue", "generate", "detokenize"} else None

    found = wait_until(spans)
    for name, span in found.items():
        expected_parent = parent if name == "request" else found["request"].span_id.hex()
        assert span.parent_span_id.hex() == expected_parent
    return result, found


def test_a_traceparent_gets_a_span_from_every_stage(guarded, collector):
    response, spans = traced(collector, partial(guarded.http.post, "/v1/completions", json={"prompt": "Hi"}))
    assert response.status_code == 200
    for span in spans.values():
        values = [attribute.value.string_value for attribute in span.attributes]
        assert response.headers["x-request-id"] in values


def test_a_traceparent_is_followed_over_grpc(guarded, collector):
    with triton.connect(guarded) as client:
        inputs = triton.tensors(text_input="Hi", max_tokens=2)
        result, _ = traced(collector, partial(client.infer, "ensemble", inputs))
    assert result.as_numpy("text_output").size == 1


def test_listening_beyond_loopback_with_no_key_warns(redis_url, tmp_path):
    require(os.geteuid() == 0, "root, for a network namespace in which nothing can reach the port")
    with Stages(
        tmp_path, port=8000, host="0.0.0.0", redis_url=redis_url, broker_address="ipc://none"
    ) as stages:
        stages.start("gateway", prefix=[program("unshare"), "--net"], cwd=tmp_path)
        wait_until(lambda: "0.0.0.0 with no --api-key" in stages.log("gateway"))
