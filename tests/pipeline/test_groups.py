import random
import signal
import subprocess
import sys
from contextlib import ExitStack
from itertools import islice

import psutil
import pytest

from tests.support.processes import Server, clean_environment, flags, free_port, is_gone
from tests.support.streams import together
from tests.support.waiting import wait_until
from tokenline.runtime.subprocesses import die_with_parent

LONG_PREFILL = {"prompt": list(range(100, 12100)), "max_tokens": 4, "seed": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def pair(tiny_model, tmp_path_factory):
    with Server(
        tmp_path_factory.mktemp("pair"), model=tiny_model, tensor_parallel=2, stall_timeout=5
    ) as running:
        yield running


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["kill", "freeze"])
def test_a_lost_rank_changes_nothing_in_prefill_or_decode(pair, server, streams, rank, number):
    pair.wait_until_whole()
    ranks = [psutil.Process(pair.pid("worker", index)) for index in range(2)]
    body = LONG_PREFILL | {"prompt": [rank, int(number), *LONG_PREFILL["prompt"]]}
    streams.begin(pair.url)
    prefilling = pair.client.submit(**body)
    # From Redis, since /v1/status can lag by as long as the prefill takes.
    wait_until(lambda: pair.redis.hget(f"tokenline:request:{prefilling}", "state") == "running")
    log = f"tokenline:events:{streams.readers[0].request_id}"
    steps = pair.redis.xlen(log)
    wait_until(lambda: pair.redis.xlen(log) > steps + 2)
    pair.signal(ranks[rank].pid, number)
    assert streams.are_running() and not pair.client.get(prefilling)["choices"][0]["token_ids"]
    assert list(pair.client.events(prefilling))[1:] == list(server.client.stream(**body))[1:]
    streams.assert_unchanged()
    wait_until(lambda: all(map(is_gone, ranks)))


def test_random_cancels_never_split_the_ranks(pair):
    pair.wait_until_whole()

    def run(index):
        request_id = pair.client.submit(prompt="Hi" * (1 + index), max_tokens=60)
        if random.Random(index).random() < 0.5:
            list(islice(pair.client.events(request_id), index % 20))
            pair.client.cancel(request_id)
        return list(pair.client.events(request_id))[-1]["state"]

    before = pair.pid("worker")
    assert set(together(run, range(50))) <= {"completed", "cancelled"}
    pair.wait_until_idle()
    assert pair.pid("worker") == before and [stage["rank"] for stage in pair.stages("worker")] == [0, 1]


def test_a_stream_moves_from_ranks_started_by_hand_to_a_single_worker(tiny_model, streams, tmp_path):
    with Server(tmp_path, model=tiny_model) as server, ExitStack() as stack:
        settings = {
            "model": tiny_model,
            "tensor_parallel": 2,
            "stall_timeout": 5,
            "threads": 1,
            "group_address": f"127.0.0.1:{free_port()}",
        }
        settings["broker_address"] = f"ipc://{tmp_path}/data/run/broker.sock"

        def start(rank):
            command = [sys.executable, "-m", "gpu_workers", *flags(rank=rank, **settings)]
            process = stack.enter_context(
                subprocess.Popen(command, env=clean_environment(), preexec_fn=die_with_parent())
            )
            stack.callback(process.kill)
            return process

        # Rank 1 comes only once rank 0 has begun to wait for it.
        first = psutil.Process(start(0).pid)
        wait_until(lambda: any(connection.status == "ESTABLISHED" for connection in first.net_connections()))
        second = start(1)
        wait_until(lambda: len(server.stages("worker")) == 3)
        (single,) = {stage["pid"] for stage in server.stages("worker")} - {first.pid, second.pid}
        server.signal(single, signal.SIGTERM)
        wait_until(lambda: len(server.stages("worker")) == 2)
        streams.begin(server.url)
        second.kill()
        assert streams.are_running()
        streams.assert_unchanged()
        wait_until(lambda: is_gone(first))
