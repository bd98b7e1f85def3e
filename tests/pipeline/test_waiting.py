"""A small server that is full, slow or missing something."""

import pickle
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import msgpack
import openai
import pytest
import zmq

from tests.support import hashed_models
from tests.support.processes import TOY_WORKER, RedisServer, ToyServer, flags, frozen, gated_environment
from tests.support.streams import frames, together
from tests.support.waiting import wait_until
from tokenline.runtime.stage import STARTUP_EXIT_CODE

MAX_QUEUE = 8


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    settings = {"kv_cache_tokens": 256, "max_queue": MAX_QUEUE, "keep_alive": 0.1}
    with ToyServer(folder, broker_address=f"ipc://{folder}/broker", **settings) as running:
        yield running


def test_a_full_queue_refuses_and_a_full_cache_changes_no_reply(small):
    def complete(seed):
        body = {"prompt": "Hi", "seed": seed, "max_tokens": 100, "frequency_penalty": 1, "ignore_eos": True}
        return small.http.post("/v1/completions", json=body | {"logprobs": 0}).json()["choices"]

    with ThreadPoolExecutor(MAX_QUEUE) as pool, small.steps.held():
        crowded = pool.map(complete, range(MAX_QUEUE))
        small.wait_for_sequences(MAX_QUEUE)
        refused = small.http.post("/v1/completions", json={"prompt": "Hi"})
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert list(crowded) == list(map(complete, range(MAX_QUEUE)))
    wait_until(lambda: small.stages("worker")[0]["preemptions"])
    small.wait_until_idle()


def test_the_sdk_reads_through_keep_alives(small):
    sdk = openai.OpenAI(base_url=f"{small.url}/v1", api_key="unused", max_retries=0)
    with small.steps.held():
        stream = sdk.completions.create(model=small.model, prompt="Hi", max_tokens=20, n=2, stream=True)
        small.steps.allow(1)
        next(stream)
        # A second reader of the same request shows when the first has been sent its keep-alives.
        request_id = stream.response.headers["x-request-id"]
        with small.http.stream("GET", f"/v1/requests/{request_id}/events") as response:
            comments = (line for line in response.iter_lines() if line.startswith(":"))
            assert [next(comments) for _ in range(4)] == [": keep-alive"] * 4
    assert 1 + len(list(stream)) == 20 * 2


def test_a_queued_request_can_be_cancelled(small):
    with ThreadPoolExecutor() as pool, frozen(small.child(small.pid("tokenizer"))):
        waiting = pool.submit(small.http.post, "/v1/completions", json={"prompt": "Hi", "stream": True})
        (request_id,) = wait_until(lambda: small.redis.zrange("tokenline:active:interactive", 0, -1))
        assert small.client.cancel(request_id)["state"] == "cancelled"
        assert waiting.result().status_code == 499


def test_garbage_on_the_brokers_socket_is_dropped_and_logged(small):
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger = 0
        socket.connect(small.settings["broker_address"])
        socket.send(random.Random(0).randbytes(64))
        socket.send_multipart([b"", pickle.dumps({"a": 1})])
        socket.send_multipart([b"", msgpack.packb([99, "Heartbeat", {}])])
        assert socket.poll(30_000) and b"protocol 99" in socket.recv()
    assert small.log.count("Dropped a bad message") == 3
    assert small.client.generate(prompt="Hi", max_tokens=1)["state"] == "completed"


def refusal_of_worker(server, module, model):
    worker_flags = flags(
        served_model_name=server.model, model=model, broker_address=server.settings["broker_address"]
    )
    result = subprocess.run(
        [sys.executable, "-m", module, *worker_flags],
        capture_output=True,
        text=True,
        timeout=120,
        env=gated_environment(server.steps),
    )
    assert result.returncode == STARTUP_EXIT_CODE == 78
    assert "Give it that model, or another --served-model-name" in result.stderr
    return result.stderr


def test_a_worker_with_the_same_name_and_other_weights_is_refused(small, tmp_path):
    model = hashed_models.write_model(tmp_path / "llama", "llama")
    other = hashed_models.write_model(tmp_path / "qwen3", "qwen3")
    shutil.copy(other / "model.safetensors", model)
    assert "its weights fingerprint" in refusal_of_worker(small, TOY_WORKER, model)


@pytest.mark.slow
def test_a_real_worker_with_another_tokenizer_is_refused(small, tiny_model):
    assert "its tokenizer fingerprint" in refusal_of_worker(small, "gpu_workers", tiny_model)


def test_health_follows_the_only_worker(small):
    assert small.http.get("/health").status_code == 200
    with small.without_restarts():
        small.signal(small.pid("worker"))
        wait_until(lambda: small.http.get("/health").json().get("missing") == ["worker"])
        assert small.http.get("/health").status_code == 503
        assert small.http.get("/health/live").status_code == 200
    small.wait_until_whole()
    assert small.http.get("/health").status_code == 200


@pytest.mark.slow
def test_nothing_waits_forever(tmp_path):
    body = {"prompt": "Hi", "max_tokens": 5}
    settings = {"unavailable_timeout": 1, "retention": 2}
    with RedisServer(tmp_path) as redis, ToyServer(tmp_path, redis_url=redis.url, **settings) as server:
        with server.steps.held():
            request_id = server.client.submit(**body)
            with server.http.stream("GET", f"/v1/requests/{request_id}/events") as response:
                redis.kill()
                *_, (event_id, last) = frames(response)
        assert event_id is None and "Redis has been unavailable" in last
        redis.start()
        server.wait_until_whole()
        ended = server.client.generate(**body)["id"]

        with server.without_restarts():
            for role in ("worker", "broker"):
                server.signal(server.pid(role))
                wait_until(lambda role=role: not server.stages(role))
                replies = together(lambda _: server.http.post("/v1/requests", json=body), range(2))
                assert [reply.status_code for reply in replies] == [503, 503]
                assert f"No {role} has been up" in replies[0].text
        wait_until(lambda: server.http.get(f"/v1/requests/{ended}").status_code == 404)
