"""Real signals to real processes, under streams whose every byte is known."""

from itertools import islice
from signal import SIGINT, SIGKILL, SIGSTOP, SIGTERM

import pytest

from tests.support.processes import GatedServer, RedisServer, ToyServer, is_gone
from tests.support.streams import Streams
from tests.support.toy_worker import CRASHING_TOKEN
from tests.support.waiting import wait_until
from tokenline import errors

# Short enough that the broker drops a frozen process before the supervisor kills it, after 3 s.
STALL_TIMEOUT = 8
KILL_AND_FREEZE = [
    pytest.param(SIGKILL, id="kill"),
    pytest.param(SIGSTOP, id="freeze", marks=pytest.mark.slow),
]


@pytest.fixture(scope="module")
def shared_single(tmp_path_factory):
    with ToyServer(tmp_path_factory.mktemp("single"), stall_timeout=STALL_TIMEOUT) as running:
        yield running


@pytest.fixture
def single(shared_single):
    """One process of each role."""
    shared_single.wait_until_whole()
    return shared_single


@pytest.fixture(scope="module")
def doubled(tmp_path_factory):
    counts = {"workers": 2, "tokenizers": 2, "detokenizers": 2, "gateways": 2}
    with ToyServer(tmp_path_factory.mktemp("doubled"), **counts) as running:
        yield running


@pytest.fixture(scope="module")
def streams(shared_single):
    return Streams(shared_single)


@pytest.mark.parametrize("role", ["worker", "detokenizer", "broker", "gateway", "redis"])
@pytest.mark.parametrize("number", KILL_AND_FREEZE)
def test_streams_outlive_the_only_process_of_a_role(single, streams, role, number):
    victim = single.child(single.pid(role))
    with streams.midway(single):
        attempts = single.attempts(streams.request_ids)
        victim.send_signal(number)
        # Unless it is the victim, the worker makes tokens that have nowhere to go.
        single.steps.allow(5)
        wait_until(lambda: is_gone(victim))
        if role == "gateway":
            wait_until(lambda: all(reader.num_connections > 1 for reader in streams.readers))
        elif role != "redis":
            single.wait_until_recovered(attempts)
    streams.assert_unchanged()


@pytest.mark.parametrize("number", KILL_AND_FREEZE)
def test_requests_outlive_their_tokenizer(single, streams, number):
    victim = single.child(single.pid("tokenizer"))
    # Frozen first, so that the requests stay on it.
    victim.send_signal(SIGSTOP)
    streams.start(single)
    wait_until(lambda: any(stage["requests"] for stage in single.stages("tokenizer")))
    victim.send_signal(number)
    streams.assert_unchanged()
    assert is_gone(victim)


def test_the_client_reconnects_by_itself(single):
    body = {"prompt": "Hi", "seed": 1, "max_tokens": 100, "ignore_eos": True}
    gateway = single.child(single.pid("gateway"))
    with single.steps.held():
        request_id = single.client.submit(**body)
        events = single.client.events(request_id)
        single.steps.allow(4)
        log = list(islice(events, 5))
        gateway.send_signal(SIGINT)
        wait_until(lambda: is_gone(gateway))
        # So the first connection cannot have brought the rest.
        assert single.log_length(request_id) < 100
    log += events
    assert [event["number"] for event in log] == list(range(1, 103))
    (unbroken,) = single.client.generate(**body)["choices"]
    assert [event["token_id"] for event in log[1:-1]] == unbroken["token_ids"]


def test_a_request_that_keeps_crashing_workers_is_the_only_one_to_fail(single, streams):
    single.wait_until_idle()
    with streams.midway(single):
        crashing = single.client.submit(prompt=[CRASHING_TOKEN], max_tokens=1)
        single.wait_for_sequences(streams.NUM_SEQUENCES + 1)
    with pytest.raises(errors.RequestCrashed):
        list(single.client.events(crashing))
    streams.assert_unchanged()
    assert single.client.generate(prompt="Hi", max_tokens=1)["state"] == "completed"


def test_a_real_workers_successor_gives_the_same_bits(hashed_model, tmp_path):
    with GatedServer(tmp_path, model=hashed_model) as server:
        streams = Streams(server)
        with streams.midway(server):
            attempts = server.attempts(streams.request_ids)
            server.signal(server.pid("worker"))
            server.wait_until_recovered(attempts)
        streams.assert_unchanged()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("role", "number"),
    [("worker", SIGKILL), ("worker", SIGTERM), ("detokenizer", SIGTERM)],
    ids=["kill-worker", "stop-worker", "stop-detokenizer"],
)
def test_streams_move_to_another_process(doubled, streams, role, number):
    doubled.wait_until_whole()
    victim = doubled.child(doubled.pid(role))
    with doubled.without_restarts():
        with streams.midway(doubled):
            attempts = doubled.attempts(streams.request_ids)
            victim.send_signal(number)
            # The load is spread, so the victim had some of the requests.
            wait_until(lambda: is_gone(victim) and doubled.recovered_since(attempts))
        streams.assert_unchanged()
    # A process that said goodbye did not crash.
    logged_as_crash = f"Lost the {role} with pid {victim.pid}" in doubled.log
    assert logged_as_crash == (number == SIGKILL)


@pytest.mark.slow
def test_a_whole_server_restarts_on_its_data_folder(streams, tmp_path):
    with ToyServer(tmp_path) as server:
        with streams.midway(server):
            children = server.children()
            server.process.kill()
            wait_until(lambda: all(map(is_gone, children)), timeout=5)
            server.start()
        streams.assert_unchanged()


@pytest.mark.slow
def test_redis_loses_its_tail_and_then_everything(streams, tmp_path):
    with RedisServer(tmp_path) as redis, ToyServer(tmp_path, redis_url=redis.url) as server:
        with streams.midway(server):
            redis.client.save()
            streams.advance(server, num_tokens=20)
            redis.kill()
            assert server.http.post("/v1/completions", json={"prompt": "Hi"}).status_code == 503
            wait_until(lambda: server.http.get("/health").json().get("missing") == ["redis"])
            redis.start()
            for reader in streams.readers:
                assert 0 < server.log_length(reader.request_id) < reader.event_numbers[-1]
        streams.assert_unchanged()

        with streams.midway(server):
            redis.kill()
            (tmp_path / "dump.rdb").unlink()
            redis.start()
            wait_until(lambda: all(reader.error for reader in streams.readers))
            assert {reader.error["code"] for reader in streams.readers} == {"request_lost"}
            # With the steps held, only an abort can empty the worker.
            server.wait_until_idle()
        assert server.client.generate(prompt="Hi", max_tokens=1)["state"] == "completed"
