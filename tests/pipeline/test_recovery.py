"""Real signals to real processes, under streams whose every byte is known."""

import signal

import psutil
import pytest

from tests.support.processes import RedisServer, Server, is_gone
from tests.support.waiting import wait_until
from tokenline import errors


@pytest.fixture(scope="module")
def doubled(tiny_model, tmp_path_factory):
    settings = {"workers": 2, "tokenizers": 2, "detokenizers": 2, "gateways": 2, "stall_timeout": 5}
    with Server(tmp_path_factory.mktemp("doubled"), model=tiny_model, **settings) as running:
        yield running


@pytest.fixture(scope="module")
def single(tiny_model, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("single"), model=tiny_model, stall_timeout=5) as running:
        yield running


@pytest.mark.parametrize("role", ["worker", "detokenizer", "broker", "gateway", "redis"])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["kill", "freeze"])
def test_streams_outlive_the_only_process_of_a_kind(single, streams, role, number):
    single.wait_until_whole()
    pid = single.pid(role)
    process = psutil.Process(pid)
    streams.begin(single.url)
    single.signal(pid, number)
    assert streams.are_running()
    streams.assert_unchanged()
    wait_until(lambda: is_gone(process))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["kill", "freeze"])
def test_a_request_outlives_its_tokenizer(single, streams, number):
    single.wait_until_whole()
    single.signal(single.pid("tokenizer"), number)
    streams.begin(single.url)
    streams.assert_unchanged()


@pytest.mark.parametrize(
    ("role", "number"),
    [("worker", signal.SIGKILL), ("worker", signal.SIGTERM), ("detokenizer", signal.SIGTERM)],
)
def test_streams_move_to_another_process(doubled, streams, role, number):
    doubled.wait_until_whole()
    pid, losses = doubled.pid(role), doubled.log.count("Lost the")
    streams.begin(doubled.url)
    doubled.signal(pid, number)
    assert streams.are_running()
    streams.assert_unchanged()
    # A stop that was announced is nobody's crash.
    assert doubled.log.count("Lost the") == losses + (number == signal.SIGKILL)


def test_the_client_reconnects_by_itself(single):
    single.wait_until_whole()
    body, log = {"prompt": "Hi", "seed": 1, "max_tokens": 2500, "ignore_eos": True}, []
    for event in single.client.stream(**body):
        log.append(event)
        if len(log) == 5:
            single.signal(single.pid("gateway"), signal.SIGTERM)
    assert [event["number"] for event in log] == list(range(1, 2503))
    assert [event["token_id"] for event in log[1:-1]] == single.client.generate(**body)["choices"][0][
        "token_ids"
    ]


def test_a_request_that_keeps_crashing_workers_fails_alone(single):
    single.wait_until_whole()
    # Its first token is seconds of prefill away, and the test kills each worker that it reaches.
    poison = single.client.submit(prompt=[7] * 32_000, max_tokens=1, background=True)
    attempts = set()

    def new_attempt():
        state, attempt = single.redis.hmget(f"tokenline:request:{poison}", "state", "attempt")
        return state == "running" and attempt not in attempts and attempt

    for _ in range(3):
        attempts.add(wait_until(new_attempt))
        wait_until(lambda: any(worker["running"] for worker in single.stages("worker")))
        single.signal(single.pid("worker"))
        wait_until(lambda: not single.stages("worker"))
    with pytest.raises(errors.RequestCrashed):
        list(single.client.events(poison))
    assert single.client.generate(prompt="Hi", max_tokens=1)["state"] == "completed"


def test_a_whole_server_restarts_on_its_data_folder(tiny_model, streams, tmp_path):
    with Server(tmp_path, model=tiny_model) as server:
        streams.begin(server.url)
        children = server.children()
        server.process.kill()
        assert streams.are_running()
        wait_until(lambda: all(map(is_gone, children)), timeout=5)
        server.start()
        streams.assert_unchanged()


def test_redis_loses_its_tail_and_then_everything(tiny_model, streams, tmp_path):
    with RedisServer(tmp_path) as redis, Server(tmp_path, model=tiny_model, redis_url=redis.url) as server:
        streams.begin(server.url)
        redis.client.save()
        reader = streams.readers[0]
        reader.wait_for(redis.client.xlen(f"tokenline:events:{reader.request_id}") + 20)
        redis.kill()
        assert streams.are_running()
        assert server.http.post("/v1/completions", json={"prompt": "Hi"}).status_code == 503
        wait_until(lambda: server.http.get("/health").json().get("missing") == ["redis"])
        redis.start()
        streams.assert_unchanged()

        streams.begin(server.url)
        redis.kill()
        (tmp_path / "dump.rdb").unlink()
        redis.start()
        for reader in streams.readers:
            reader.join()
            assert reader.error["code"] == "request_lost"
        server.wait_until_idle()
        assert server.client.generate(prompt="Hi", max_tokens=1)["state"] == "completed"
