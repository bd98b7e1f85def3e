"""Keys, CORS, logs and spans, on one server that has all of them on."""

import json
import os
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from tritonclient.utils import InferenceServerException

from tests.support import triton
from tests.support.processes import Server, Stages, free_port, tokenline
from tests.support.programs import program, require
from tests.support.waiting import wait_until
from tokenline import Client, errors

ONE, TWO, THREE = "key-number-one", "key-number-two", "key-number-three"
ORIGIN = "https://app.example"
LONG = {"prompt": "Hi", "max_tokens": 30000, "ignore_eos": True}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def collector():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            sent = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
            listener.spans += [
                s for group in sent.resource_spans for scope in group.scope_spans for s in scope.spans
            ]
            self.send_response(200 if self.path == "/v1/traces" else 404)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        listener.spans = []
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        yield listener
        listener.shutdown()


@pytest.fixture(scope="module")
def guarded(tiny_model, tmp_path_factory, collector):
    settings = {"api_key": f"{ONE},{TWO}, {THREE}", "max_key_requests": 2, "cors_allow_origin": ORIGIN}
    settings |= {"log_format": "json", "log_level": "debug", "grpc_port": free_port(), "pause_after": 2}
    settings |= {"otlp_endpoint": f"http://127.0.0.1:{collector.server_port}"}
    with Server(tmp_path_factory.mktemp("guarded"), model=tiny_model, **settings) as server:
        yield server


def test_every_route_needs_a_key_but_health_metrics_and_the_page(guarded):
    paths = guarded.http.get("/openapi.json", headers=bearer(TWO)).json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    routes += [
        ("get", path) for path in ("/", "/page/chat.js", "/openapi.json", "/page/../v1/status", "/health/")
    ]
    for headers in ({}, bearer("wrong"), bearer(""), {"authorization": ONE}, bearer(f"{ONE},{TWO}")):
        headers = {name: value.strip() for name, value in headers.items()}
        admitted = {
            route for route in routes if guarded.http.request(*route, headers=headers).status_code != 401
        }
        opened = [
            "/health",
            "/health/live",
            "/v2/health/live",
            "/v2/health/ready",
            "/metrics",
            "/",
            "/page/chat.js",
        ]
        assert admitted == {("get", path) for path in opened}
    assert len(routes) > 30


def test_clients_send_their_key_and_name_a_refusal(guarded):
    with pytest.raises(openai.AuthenticationError):
        openai.OpenAI(base_url=f"{guarded.url}/v1", api_key="wrong").models.list()
    assert openai.OpenAI(base_url=f"{guarded.url}/v1", api_key=THREE).models.list().data
    with pytest.raises(errors.Unauthorized):
        Client(guarded.url).status()
    assert "needs an API key" in tokenline("status", "--url", guarded.url).stderr
    assert tokenline("status", "--url", guarded.url, "--api-key", TWO).returncode == 0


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
    body = LONG | {"background": True}
    own = one.submit(**body, idempotency_key="same")
    response = guarded.http.post(
        "/v1/responses", json={"input": "Hi", "max_output_tokens": 2}, headers=bearer(ONE)
    )
    stored = response.json()["id"]
    for method, path, content, extra in [
        *(
            (method, f"/v1/requests/{own}{end}", None, {})
            for method, end in [("GET", ""), ("GET", "/events")]
        ),
        ("POST", f"/v1/requests/{own}/cancel", None, {}),
        ("DELETE", f"/v1/requests/{own}", None, {}),
        ("POST", "/v1/requests", body, {"last-event-id": f"{own}:1"}),
        *((method, f"/v1/responses/{stored}", None, {}) for method in ("GET", "DELETE")),
        ("POST", "/v1/responses", {"input": "Hi", "previous_response_id": stored}, {}),
    ]:
        assert (
            guarded.http.request(method, path, json=content, headers=bearer(TWO) | extra).status_code == 404
        )
    assert (other := two.submit(**body, idempotency_key="same")) != own
    assert one.get(own)["state"] in ("queued", "running")
    assert one.cancel(own)["state"] == two.cancel(other)["state"] == "cancelled"


def test_a_triton_stop_reaches_only_its_own_keys_call(guarded):
    asked = triton.tensors(input_ids=[1], request_output_len=30000, streaming=True)
    stop = triton.tensors(input_ids=[1], stop=True)
    with triton.connect(guarded) as client, triton.connect(guarded) as other:
        results = triton.open_stream(client, bearer(ONE))
        client.async_stream_infer("tensorrt_llm", asked, request_id="7")
        results.get(timeout=60)
        other.infer("tensorrt_llm", stop, request_id="7", headers=bearer(TWO))
        assert not any(triton.is_final(results.get(timeout=60)) for _ in range(results.qsize() + 300))
        other.infer("tensorrt_llm", stop, request_id="7", headers=bearer(ONE))
    assert results.qsize() < 20000


def test_a_key_shares_cached_prefixes_only_with_itself(guarded):
    def hits(key):
        before = guarded.stages("worker")[0]
        Client(guarded.url, api_key=key).generate(prompt=list(range(100, 165)), max_tokens=1)
        after = wait_until(
            lambda: (
                (now := guarded.stages("worker")[0])["admitted_tokens"] >= before["admitted_tokens"] + 65
                and now
            )
        )
        return after["cached_tokens"] - before["cached_tokens"]

    assert [hits(key) for key in (ONE, TWO, ONE, TWO)] == [0, 0, 64, 64]


def test_one_key_cannot_fill_the_queue_and_paused_requests_do_not_count(guarded):
    busy = Client(guarded.url, patience=0, api_key=THREE)
    held = [busy.submit(**LONG, background=True), busy.submit(**LONG)]
    with pytest.raises(errors.Overloaded, match=r"2 unfinished requests \(--max-key-requests"):
        busy.submit(**LONG)
    assert guarded.client.generate(prompt="Hi", max_tokens=1)
    wait_until(lambda: guarded.redis.hget(f"tokenline:request:{held[1]}", "state") == "paused")
    assert busy.generate(prompt="Hi", max_tokens=1)
    for request_id in held:
        busy.cancel(request_id)
    assert not guarded.redis.keys("tokenline:tenant:*")


def test_cors_is_only_for_the_origins_named(guarded, server):
    def allowed(running, origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        headers["access-control-request-headers"] = "authorization, last-event-id"
        response = running.http.options("/v1/completions", headers=headers)
        return response.is_success and response.headers.get("access-control-allow-origin") == origin

    assert allowed(guarded, ORIGIN) and not allowed(guarded, "https://other.example")
    assert not allowed(server, ORIGIN)
    assert "access-control-allow-origin" not in server.http.get("/health", headers={"origin": ORIGIN}).headers


def test_logs_name_the_request_and_hold_no_prompt_or_key(guarded):
    request_id = guarded.client.generate(prompt="swordfish", max_tokens=2)["id"]
    for body in ({"prompt": "swordfish " * 40000}, {"prompt": "a", "guided_regex": "(swordfish"}):
        assert (
            guarded.http.post("/v1/completions?swordfish", json=body, headers=bearer(ONE)).status_code == 400
        )
    guarded.http.get("/swordfish", headers=bearer("swordfish"))
    wait_until(lambda: guarded.log.count("POST /v1/completions 400") > 1)
    lines = list(map(json.loads, guarded.log.splitlines()))
    named = {line["stage"] for line in lines if line.get("request_id") == request_id}
    assert named == {"gateway", "tokenizer", "worker", "detokenizer"}
    assert "swordfish" not in guarded.log and "key-number" not in guarded.log
    assert "key-number" not in str([guarded.redis.hgetall(key) for key in guarded.redis.keys("*:request:*")])


def traced(collector, call):
    """The spans of a call that is given a traceparent, once there is one from every stage."""
    trace, parent = os.urandom(16).hex(), "cd" * 8
    result = call(headers=bearer(ONE) | {"traceparent": f"00-{trace}-{parent}-01"})

    def spans():
        found = {span.name: span for span in collector.spans if span.trace_id.hex() == trace}
        return found if found.keys() == {"request", "tokenize", "queue", "generate", "detokenize"} else None

    found = wait_until(spans)
    for name, span in found.items():
        assert span.parent_span_id.hex() == (parent if name == "request" else found["request"].span_id.hex())
    return result, found


def test_a_traceparent_gets_a_span_from_every_stage(guarded, collector):
    response, spans = traced(collector, partial(guarded.http.post, "/v1/completions", json={"prompt": "Hi"}))
    for span in spans.values():
        assert response.headers["x-request-id"] in [each.value.string_value for each in span.attributes]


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
