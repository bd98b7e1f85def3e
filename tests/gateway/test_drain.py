"""What a gateway and a whole server do with open requests when they are told to stop."""

import http.client
import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice

import httpx2
import openai
import pytest

from tests.support import triton
from tests.support.processes import ToyServer, accepts, free_port, is_gone
from tests.support.waiting import wait_until

# Far longer than a test may take, so only an empty gateway exits.
NO_DEADLINE = 3600
BODY = {"prompt": "Hi", "max_tokens": 20, "seed": 1}
TENSORS = {"input_ids": [5, 6], "input_lengths": 2, "request_output_len": 6}


def toy_server(folder, **settings):
    return ToyServer(folder, **{"drain_timeout": NO_DEADLINE, "grpc_port": free_port(), **settings})


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    with toy_server(tmp_path_factory.mktemp("drain")) as running:
        yield running


@pytest.fixture
def server(shared_server):
    shared_server.wait_until_whole()
    wait_until(lambda: len(shared_server.stages("gateway")) == 1)
    shared_server.wait_until_idle()
    wait_until(lambda: accepts(shared_server.settings["grpc_port"]))
    return shared_server


def completions(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0).completions


def begin_stream(server):
    """With the steps held. Gives the first chunk's text, and the stream."""
    stream = completions(server).create(model=server.model, stream=True, **BODY)
    server.steps.allow(1)
    return next(stream).choices[0].text, stream


def text_of(stream):
    return "".join(chunk.choices[0].text for chunk in stream)


def begin_drain(server):
    """Returns the draining gateway, once its successor has joined."""
    gateway = server.child(server.pid("gateway"))
    gateway.terminate()
    # A new connection waits for the successor.
    wait_until(lambda: len(httpx2.get(f"{server.url}/v1/status", timeout=60).json().get("stages", ())) == 6)
    return gateway


def idle_connection(server):
    connection = http.client.HTTPConnection("127.0.0.1", server.settings["port"], timeout=60)
    assert ask(connection, "GET", "/health")[0].status == 200
    return connection


def ask(connection, method, path, body=None):
    connection.request(method, path, body and json.dumps(body))
    response = connection.getresponse()
    return response, json.load(response)


def test_open_http_requests_finish_while_a_successor_takes_the_new_ones(server):
    expected = completions(server).create(model=server.model, **BODY).choices[0].text
    probing, posting, idle = (idle_connection(server) for _ in range(3))
    with closing(idle), ThreadPoolExecutor() as pool:
        with server.steps.held():
            first_text, stream = begin_stream(server)
            waiting = pool.submit(completions(server).create, model=server.model, **BODY)
            server.wait_for_sequences(2)
            gateway = begin_drain(server)

            assert ask(probing, "GET", "/health/live")[0].status == 200
            response, body = ask(probing, "GET", "/health")
            assert (response.status, body) == (503, {"status": "draining"})
            response, body = ask(posting, "POST", "/v1/completions", BODY)
            assert (response.status, body["error"]["code"]) == (503, "unavailable")
            assert response.headers["x-should-retry"] == "true" and response.will_close
            assert httpx2.get(f"{server.url}/health").status_code == 200
        assert first_text + text_of(stream) == waiting.result().choices[0].text == expected
        wait_until(lambda: is_gone(gateway))
    assert "restarting it" not in server.log and "Traceback" not in server.log


def test_open_grpc_calls_finish_and_idle_ones_do_not_hold_the_gateway(server):
    def send(client, **values):
        client.async_stream_infer("tensorrt_llm", triton.tensors(**TENSORS, streaming=True, **values))

    with (
        triton.connect(server) as busy,
        triton.connect(server) as idle_stream,
        triton.connect(server) as idle_channel,
        ThreadPoolExecutor() as pool,
    ):
        expected = idle_channel.infer("tensorrt_llm", triton.tensors(**TENSORS)).as_numpy("output_ids")
        idle_results, results = triton.open_stream(idle_stream), triton.open_stream(busy)
        with server.steps.held():
            send(busy)
            unary = pool.submit(busy.infer, "tensorrt_llm", triton.tensors(**TENSORS))
            server.wait_for_sequences(2)
            gateway = begin_drain(server)
            assert idle_results.get(timeout=60).status() == "StatusCode.UNAVAILABLE"
            send(busy)
            assert "This gateway is stopping" in str(results.get(timeout=60))
        assert (unary.result().as_numpy("output_ids") == expected).all()
        assert [triton.is_final(results.get(timeout=60)) for _ in range(6)] == [False] * 5 + [True]
        wait_until(lambda: is_gone(gateway))
        assert idle_channel.is_server_live()
    assert "Traceback" not in server.log


def test_a_cancelled_grpc_call_does_not_hold_the_gateway(server):
    with triton.connect(server) as client, server.steps.held():
        triton.open_stream(client)
        client.async_stream_infer("tensorrt_llm", triton.tensors(**TENSORS))
        call = client.async_infer("tensorrt_llm", triton.tensors(**TENSORS), lambda result, error: None)
        server.wait_for_sequences(2)
        gateway = begin_drain(server)
        call.cancel()
        client.stop_stream(cancel_requests=True)
        wait_until(lambda: is_gone(gateway))
        server.wait_until_idle()


def test_a_second_signal_tells_streams_to_resume_elsewhere(server):
    with server.steps.held():
        _, stream = begin_stream(server)
        gateway = begin_drain(server)
        gateway.terminate()
        with pytest.raises(openai.APIError, match="Resume with Last-Event-ID"):
            text_of(stream)
        wait_until(lambda: is_gone(gateway))


@pytest.mark.slow
@pytest.mark.parametrize("drain_timeout", [0, 0.5])
def test_at_the_deadline_streams_resume_elsewhere_and_a_stuck_client_is_left(drain_timeout, tmp_path):
    with (
        toy_server(tmp_path, drain_timeout=drain_timeout) as server,
        closing(idle_connection(server)) as stuck,
    ):
        gateway = server.child(server.pid("gateway"))
        stuck.request("POST", "/v1/completions", "{", {"content-length": "100"})
        with server.steps.held():
            _, stream = begin_stream(server)
            resuming = server.client.stream(**BODY)
            events = list(islice(resuming, 1))
            gateway.terminate()
            with pytest.raises(openai.APIError, match="Resume with Last-Event-ID"):
                text_of(stream)
            wait_until(lambda: is_gone(gateway))
        assert [event["number"] for event in [*events, *resuming]] == list(range(1, 23))


def test_a_stopping_server_keeps_its_stages_running_until_its_streams_end(tmp_path):
    with toy_server(tmp_path) as server:
        expected = completions(server).create(model=server.model, **BODY).choices[0].text
        worker = server.pid("worker")
        with server.steps.held():
            first_text, stream = begin_stream(server)
            server.process.terminate()
            wait_until(lambda: not accepts(server.settings["port"]))
            server.signal(worker)
        assert first_text + text_of(stream) == expected
        assert server.process.wait(60) == 0


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "twice"])
def test_a_server_can_be_stopped_at_once(number, tmp_path):
    with toy_server(tmp_path) as server, server.steps.held():
        _, stream = begin_stream(server)
        children = server.children()
        if number == signal.SIGTERM:
            server.process.terminate()
            wait_until(lambda: "Draining" in server.log)
        server.process.send_signal(number)
        with pytest.raises(openai.APIError, match="Resume with Last-Event-ID"):
            text_of(stream)
        assert server.process.wait(60) == 0 and all(map(is_gone, children))
        assert "Traceback" not in server.log
