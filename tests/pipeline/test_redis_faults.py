"""A Redis that is full, read-only or locked down never leaves the server quietly broken."""

import json
import resource
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import pytest

from tests.support.metrics import scrape
from tests.support.processes import RedisServer, ToyServer, clean_environment, flags, free_port, tokenline
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until
from tokenline import errors
from tokenline.runtime.stage import STARTUP_EXIT_CODE

BUDGET = 8 << 20
SMALL = {"prompt": "Hi", "max_tokens": 4}
HUGE = {"prompt": "Hi", "max_tokens": 30_000, "n": 8, "top_logprobs": 20}


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    # Python ignores SIGXFSZ. If Redis does too, a write past a limit on file sizes fails as on a full disk.
    with patch("subprocess.Popen", partial(subprocess.Popen, restore_signals=False)):
        running = RedisServer(tmp_path_factory.mktemp("redis"), durable=True).start()
    yield running
    running.kill()


@pytest.fixture(scope="module")
def proxy(redis):
    with Proxy(redis.port) as running:
        yield running


@pytest.fixture(scope="module")
def served(proxy, tmp_path_factory):
    url = f"redis://127.0.0.1:{proxy.port}"
    with ToyServer(tmp_path_factory.mktemp("server"), redis_url=url, redis_memory="8MiB") as running:
        yield running


def wait_for_health(server, status):
    def health():
        response = server.http.get("/health")
        return response.status_code == status and response.json()

    return wait_until(health, what=f"/health to be {status}")


@contextmanager
def configured(redis, name, value):
    previous = redis.client.config_get(name)[name]
    redis.client.config_set(name, value)
    try:
        yield
    finally:
        redis.client.config_set(name, previous)


def test_a_request_outgrows_the_budget_then_new_work_is_refused_until_room_returns(served, toy_streams):
    hogs = []
    with toy_streams.midway(served):
        hogs.append(served.client.submit(**HUGE, background=True))
    toy_streams.assert_unchanged()
    while (response := served.http.post("/v1/requests", json=HUGE | {"background": True})).status_code == 202:
        hogs.append(response.json()["id"])
        wait_until(lambda: scrape(served)["backlog_requests"] == 0)
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    assert "--redis-memory" in response.json()["error"]["message"]
    with pytest.raises(errors.StorageExhausted, match="--redis-memory"):
        list(served.client.events(hogs[-1]))

    metrics = scrape(served)
    real = sum(served.redis.memory_usage(key, samples=0) for key in served.redis.scan_iter())
    assert real <= metrics["redis_used_bytes"] <= metrics["redis_budget_bytes"] == BUDGET
    assert metrics["errors_total:storage_exhausted"] == len(hogs) and metrics["recoveries_total"] == 0
    assert served.http.get("/health").status_code == 200

    served.redis.xadd("tokenline:requests", {"id": "waiting", "request": json.dumps(SMALL)})
    for request_id in hogs:
        served.client.delete(request_id)
    assert served.client.generate(**SMALL)["state"] == "completed"
    wait_until(lambda: served.redis.hget("tokenline:request:waiting", "state") == "completed")


def test_at_maxmemory_a_request_ends_health_says_so_and_room_returns(served, redis):
    with served.steps.held():
        request_id = served.client.submit(prompt="Hi", max_tokens=1000, background=True)
        served.wait_for_sequences(1)
        with configured(redis, "maxmemory", 1000):
            assert wait_for_health(served, 503)["redis"] == "Redis is at its maxmemory"
            served.steps.release()
            with pytest.raises(errors.StorageExhausted, match="maxmemory"):
                list(served.client.events(request_id))
            refused = served.http.post("/v1/completions", json=SMALL)
            assert refused.status_code == 429 and "maxmemory" in refused.text
            served.client.delete(request_id)
    wait_for_health(served, 200)
    assert served.client.generate(**SMALL)["state"] == "completed"


def test_with_a_full_disk_health_says_so_and_streams_go_on_afterwards(served, redis, toy_streams):
    recoveries = scrape(served)["recoveries_total"]
    with served.steps.held():
        toy_streams.start(served)
        wait_until(lambda: all(toy_streams.request_ids))
        toy_streams.advance(served)
        limits = resource.prlimit(redis.process.pid, resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
        try:
            assert wait_for_health(served, 503)["redis"] == "Redis cannot write to its disk"
            served.steps.release()
            refused = served.http.post("/v1/completions", json=SMALL)
            assert refused.status_code == 503 and "cannot write to its disk" in refused.text
            served.wait_until_idle()
        finally:
            resource.prlimit(redis.process.pid, resource.RLIMIT_FSIZE, limits)
    toy_streams.assert_unchanged()
    assert scrape(served)["recoveries_total"] - recoveries == len(toy_streams.request_ids)
    wait_for_health(served, 200)


def test_streams_follow_a_primary_that_moves_behind_one_address(served, redis, proxy, toy_streams, tmp_path):
    def move_primary(old, new):
        for server in (old, new):
            server.client.config_set("repl-diskless-sync-delay", 0)
        new.client.replicaof("127.0.0.1", old.port)
        wait_until(lambda: new.client.info("replication")["master_link_status"] == "up")
        new.client.replicaof("NO", "ONE")
        proxy.target_port = new.port
        # It has no primary that answers, so it carries no events either.
        old.client.replicaof("127.0.0.1", free_port())

    with RedisServer(tmp_path) as second:
        with toy_streams.midway(served):
            move_primary(redis, second)
        toy_streams.assert_unchanged()
        wait_for_health(served, 200)
        assert served.client.generate(**SMALL)["state"] == "completed"
        wait_until(lambda: second.client.pubsub_channels("tokenline:*"), what="the gateway to listen there")


@pytest.fixture
def user_without_channels(redis_server):
    redis_server.client.execute_command("ACL SETUSER keys on >secret resetchannels ~tokenline:* +@all")
    return f"redis://keys:secret@127.0.0.1:{redis_server.port}"


def test_a_user_without_channels_is_refused_at_start_up(user_without_channels, hashed_model, tmp_path):
    settings = flags(model=hashed_model, port=0, data_dir=tmp_path, redis_url=user_without_channels)
    result = tokenline("serve", *settings)
    assert result.returncode == 1 and "&tokenline:*" in result.stderr and "secret" not in result.stderr


@pytest.mark.parametrize("stage", ["gateway", "broker", "detokenizer"])
def test_a_stage_on_its_own_refuses_that_user_too(user_without_channels, hashed_model, tmp_path, stage):
    settings = flags(
        model=hashed_model, port=0, redis_url=user_without_channels, broker_address=f"ipc://{tmp_path}/broker"
    )
    command = [sys.executable, "-m", stage, *settings]
    result = subprocess.run(command, capture_output=True, text=True, env=clean_environment(), timeout=60)
    assert result.returncode == STARTUP_EXIT_CODE and "&tokenline:*" in result.stderr


def test_the_permissions_that_the_refusal_names_are_enough(redis_url, redis_server, tmp_path):
    redis_server.client.execute_command("ACL SETUSER enough on >secret ~tokenline:* &tokenline:* +@all")
    with ToyServer(tmp_path, redis_url=f"redis://enough:secret@127.0.0.1:{redis_server.port}") as server:
        assert server.client.generate(**SMALL)["state"] == "completed"
