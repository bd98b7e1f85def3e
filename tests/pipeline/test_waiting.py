"""A small server that is full, slow or missing something."""

import pickle
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import msgpack
import openai
import pytest
import zmq

from tests.support import checkpoints
from tests.support.processes import RedisServer, Server, clean_environment, flags
from tests.support.streams import frames, together
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def small(tiny_model, tmp_path_factory):
    settings = {"kv_cache_tokens": 256, "max_queue": 8, "keep_alive": 0.1}
    with Server(tmp_path_factory.mktemp("small"), model=tiny_model, **settings) as running:
        yield running


def test_a_full_cache_changes_no_reply(small):
    def run(seed):
        body = {"prompt": "Hi", "seed": seed, "max_tokens": 100, "frequency_penalty": 1, "ignore_eos": True}
        return small.http.post("/v1/completions", json=body | {"logprobs": 0}).json()["choices"]

    pid = small.pid("worker")
    small.signal(pid, signal.SIGSTOP)
    with ThreadPoolExecutor(8) as pool:
        crowded = pool.map(run, range(8))
        wait_until(lambda: small.redis.zcard("tokenline:active:interactive") == 8)
        refused = small.http.post("/v1/completions", json={"prompt": "Hi"})
        small.signal(pid, signal.SIGCONT)
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert list(crowded) == list(map(run, range(8)))
    wait_until(lambda: small.stages("worker")[0]["preemptions"])
    small.wait_until_idle()


def test_the_sdk_reads_through_keep_alives(small):
    body = {"prompt": "Hi", "max_tokens": 250, "n": 16}
    sdk = openai.OpenAI(base_url=f"{small.url}/v1", api_key="unused", max_retries=0)
    pid = small.pid("worker")
    stream = sdk.completions.create(model=small.model, stream=True, extra_body={"ignore_eos": True}, **body)
    next(stream)
    small.signal(pid, signal.SIGSTOP)
    # A second reader of the same request shows when the first has been sent its keep-alives.
    with small.http.stream(
        "GET", f"/v1/requests/{stream.response.headers['x-request-id']}/events"
    ) as response:
        comments = (line for line in response.iter_lines() if line.startswith(":"))
        assert [next(comments) for _ in range(4)] == [": keep-alive"] * 4
    small.signal(pid, signal.SIGCONT)
    assert 1 + sum(1 for _ in stream) == 250 * 16


def test_a_queued_request_can_be_cancelled(small):
    pid = small.pid("tokenizer")
    small.signal(pid, signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(small.http.post, "/v1/completions", json={"prompt": "Hi", "stream": True})
        (request_id,) = wait_until(lambda: small.redis.zrange("tokenline:active:interactive", 0, -1))
        assert small.client.cancel(request_id)["state"] == "cancelled"
        assert waiting.result().status_code == 499
    small.signal(pid, signal.SIGCONT)


def test_garbage_on_the_brokers_socket_is_dropped_and_logged(small):
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger = 0
        socket.connect(f"ipc://{small.settings['data_dir']}/run/broker.sock")
        socket.send(random.Random(0).randbytes(64))
        socket.send_multipart([b"", pickle.dumps({"a": 1})])
        socket.send_multipart([b"", msgpack.packb([99, "Heartbeat", {}])])
        assert socket.poll(30_000) and b"protocol 99" in socket.recv()
    assert small.log.count("Dropped a bad message") == 3
    assert small.client.generate(prompt="Hi", max_tokens=1)["state"] == "completed"


def test_a_worker_with_another_model_is_turned_away(small, tmp_path):
    checkpoints.variant(tmp_path, "llama")
    address = f"ipc://{small.settings['data_dir']}/run/broker.sock"
    command = [sys.executable, "-m", "gpu_workers", *flags(model=tmp_path, broker_address=address)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, env=clean_environment())
    assert result.returncode == 78 and "Give every stage the same model" in result.stderr


def test_health_follows_the_only_worker(small):
    assert small.http.get("/health").status_code == 200
    small.signal(small.pid("worker"))
    wait_until(lambda: small.http.get("/health").status_code == 503)
    assert small.http.get("/health/live").status_code == 200
    small.wait_until_whole()


def test_nothing_waits_forever(tiny_model, tmp_path):
    body = {"prompt": "Hi", "n": 16, "ignore_eos": True}
    settings = {"model": tiny_model, "unavailable_timeout": 1, "retention": 2}
    with RedisServer(tmp_path) as redis, Server(tmp_path, redis_url=redis.url, **settings) as server:
        request_id = server.client.submit(**body)
        with server.http.stream("GET", f"/v1/requests/{request_id}/events") as response:
            redis.kill()
            *_, (event_id, last) = frames(response)
        assert event_id is None and "Redis has been unavailable" in last
        redis.start()
        server.wait_until_whole()
        ended = server.client.generate(prompt="Hi", max_tokens=1)["id"]

        # With the supervisor held, what dies stays dead.
        server.process.send_signal(signal.SIGSTOP)
        try:
            for role in ("worker", "broker"):
                server.signal(server.pid(role))
                wait_until(lambda role=role: not server.stages(role))
                replies = together(lambda _: server.http.post("/v1/requests", json=body), range(2))
                assert [reply.status_code for reply in replies] == [503, 503]
                assert f"No {role} has been up" in replies[0].text
        finally:
            server.process.send_signal(signal.SIGCONT)
        wait_until(lambda: server.http.get(f"/v1/requests/{ended}").status_code == 404)
