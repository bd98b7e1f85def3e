"""Tensor-parallel groups of real workers, checked against a single one."""

import random
from signal import SIGKILL, SIGSTOP

import psutil
import pytest

from tests.support.logs import without_cached_tokens
from tests.support.processes import GATED_WORKER, GatedServer, Stages, free_port, is_gone
from tests.support.streams import together
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shared_pair(tiny_model, tmp_path_factory):
    settings = {"tensor_parallel": 2, "stall_timeout": 5, "max_prefill_tokens": 32}
    with GatedServer(tmp_path_factory.mktemp("pair"), model=tiny_model, **settings) as running:
        yield running


@pytest.fixture
def pair(shared_pair):
    shared_pair.wait_until_whole()
    shared_pair.wait_until_idle()
    return shared_pair


def token_ids(result):
    return result["choices"][0]["token_ids"]


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("number", [SIGKILL, SIGSTOP], ids=["kill", "freeze"])
def test_a_lost_rank_changes_nothing_in_prefill_or_decode(pair, server, real_streams, rank, number):
    ranks = [pair.child(pair.pid("worker", index)) for index in range(2)]
    # Each case has a prompt that the prefix cache has not seen.
    prompt = [rank, int(number), *range(100, 2100)]
    body = {"prompt": prompt, "max_tokens": 4, "seed": 1, "ignore_eos": True, "background": True}
    num_sequences = real_streams.NUM_SEQUENCES + 1
    with real_streams.midway(pair):
        prefilling = pair.client.submit(**body)
        pair.wait_for_sequences(num_sequences)
        real_streams.advance(pair)
        wait_until(lambda: pair.stages("worker")[0]["running"] == num_sequences)
        assert not token_ids(pair.client.get(prefilling))

        attempts = pair.attempts([prefilling, *real_streams.request_ids])
        ranks[rank].send_signal(number)
        # A rank 0 that is still there begins a step that its group cannot finish.
        pair.steps.allow(1)
        wait_until(lambda: all(map(is_gone, ranks)))
        pair.wait_until_recovered(attempts)
    recovered = without_cached_tokens(pair.client.events(prefilling))
    assert recovered[1:] == without_cached_tokens(server.client.stream(**body))[1:]
    real_streams.assert_unchanged()


def test_random_cancels_never_split_the_ranks(pair, server):
    options = {"max_tokens": 60, "ignore_eos": True, "logprobs": True, "background": True}
    bodies = [options | {"prompt": "Hi" * (1 + seed), "seed": seed} for seed in range(50)]
    pids = [stage["pid"] for stage in pair.stages("worker")]
    with pair.steps.held():
        request_ids = [pair.client.submit(**body) for body in bodies]
        survivors = random.Random(0).sample(request_ids, len(request_ids))
        pair.wait_for_sequences(len(survivors))
        for num_steps in (0, 1, 4, 8, 16):
            pair.steps.allow(num_steps)
            for _ in range(5):
                assert pair.client.cancel(survivors.pop())["state"] == "cancelled"
            # None has had the steps to finish, so the worker has dropped exactly these.
            pair.wait_for_sequences(len(survivors))

    unbroken_logs = together(lambda body: without_cached_tokens(server.client.stream(**body)), bodies)
    tokens_before_cancel = []
    for request_id, unbroken in zip(request_ids, unbroken_logs, strict=True):
        _, *tokens, done = without_cached_tokens(pair.client.events(request_id))
        if request_id in survivors:
            assert [*tokens, done] == unbroken[1:]
        else:
            assert done["state"] == "cancelled"
            assert tokens == unbroken[1 : 1 + len(tokens)]
            tokens_before_cancel.append(len(tokens))
    # Cancels landed both before and during decode.
    assert min(tokens_before_cancel) == 0 < max(tokens_before_cancel)
    pair.wait_until_idle()
    assert [(stage["rank"], stage["pid"]) for stage in pair.stages("worker")] == list(enumerate(pids))


def test_a_stream_moves_from_ranks_started_by_hand_to_a_single_worker(tiny_model, real_streams, tmp_path):
    common = {"model": tiny_model, "broker_address": f"ipc://{tmp_path}/broker"}
    group = {"tensor_parallel": 2, "threads": 1, "group_address": f"127.0.0.1:{free_port()}"}
    # In one folder, they share one step gate.
    with GatedServer(tmp_path, **common) as server, Stages(tmp_path, port=0, **common, **group) as by_hand:
        by_hand.start(GATED_WORKER, "rank 0", rank=0)
        rank_0 = psutil.Process(by_hand.processes["rank 0"].pid)
        # Rank 1 comes only once rank 0 has begun to wait for it.
        wait_until(lambda: any(connection.status == "ESTABLISHED" for connection in rank_0.net_connections()))
        by_hand.start("gpu_workers", "rank 1", rank=1)
        wait_until(lambda: len(server.stages("worker")) == 3)

        with real_streams.midway(server):
            attempts = server.attempts(real_streams.request_ids)
            by_hand.processes["rank 1"].kill()
            # The load is spread, so the group had some of the requests.
            wait_until(lambda: is_gone(rank_0) and server.recovered_since(attempts))
        real_streams.assert_unchanged()
