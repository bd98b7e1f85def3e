"""What is slow or was paused is left alone, and what is stuck or frozen is not."""

import signal
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.probe_files import ProbeFiles
from tests.support.processes import Stages, ToyServer, free_port, frozen, is_gone
from tests.support.streams import Streams
from tests.support.waiting import wait_until
from tokenline import Client
from tokenline.runtime.liveness import CHECK_SECONDS

pytestmark = pytest.mark.slow

FAULTY_WORKER = "tests.support.faulty_worker"
STALL_TIMEOUT = 2
CHECKS_TO_STALL = int(STALL_TIMEOUT / CHECK_SECONDS)
BODY = {"prompt": "Hi", "seed": 1, "max_tokens": 4, "ignore_eos": True, "background": True}


class Cluster:
    """Stages started by hand, around one worker whose ranks can be given faults."""

    def __init__(self, stages, num_ranks, stall_timeout):
        self.stages = stages
        for module in ("broker", "gateway", "tokenizer_workers", "detokenizer"):
            stages.start(module)
        self.probes = [ProbeFiles(stages.folder, f"rank-{rank}") for rank in range(num_ranks)]
        group = {"tensor_parallel": num_ranks, "group_address": f"127.0.0.1:{free_port()}"}
        for rank, probes in enumerate(self.probes):
            options = group | probes.flags | {"rank": rank, "stall_timeout": stall_timeout}
            stages.start(FAULTY_WORKER, f"rank {rank}", **options)
        self.ranks = [stages.processes[f"rank {rank}"] for rank in range(num_ranks)]
        stages.wait_until_ready()
        self.client = Client(stages.url)

    @contextmanager
    def fault(self, name):
        """Gives the id of a request whose step has met the fault."""
        switch = self.stages.folder / name
        switch.touch()
        request_id = self.client.submit(**BODY)
        wait_until(switch.with_suffix(".reached").exists)
        yield request_id
        switch.unlink(missing_ok=True)


@pytest.fixture
def start_cluster(hashed_model, redis_url, tmp_path):
    settings = {"model": hashed_model, "redis_url": redis_url, "broker_address": f"ipc://{tmp_path}/broker"}
    with Stages(tmp_path, port=free_port(), grpc_port=0, threads=1, **settings) as stages:
        yield lambda num_ranks, stall_timeout=STALL_TIMEOUT: Cluster(stages, num_ranks, stall_timeout)


@pytest.mark.parametrize(
    ("num_ranks", "shares_memory", "stuck_rank"),
    [(1, True, 0), (2, True, 1), (2, False, 0)],
    ids=["alone", "shared-memory", "gloo"],
)
def test_a_slow_step_ends_well_and_a_stuck_one_ends_its_worker(
    start_cluster, tmp_path, num_ranks, shares_memory, stuck_rank
):
    if not shares_memory:
        (tmp_path / "no-shared-memory").touch()
    cluster = start_cluster(num_ranks)
    expected = cluster.client.generate(**BODY)["choices"]
    for fault in (f"slow-forward-{num_ranks - 1}", "slow-sample-0"):
        with cluster.fault(fault) as request_id:
            cluster.probes[0].wait_for_checks(2 * CHECKS_TO_STALL)
            assert all(probes.is_ready() for probes in cluster.probes)
        list(cluster.client.events(request_id))
        assert cluster.client.get(request_id)["choices"] == expected
    assert "Lost the worker" not in cluster.stages.log("broker")

    with cluster.fault(f"stuck-forward-{stuck_rank}"):
        assert [rank.wait(60) for rank in cluster.ranks] == [1] * num_ranks
    assert any("No progress" in cluster.stages.log(f"rank {rank}") for rank in range(num_ranks))


def test_a_group_outlasts_a_busy_gil_and_its_own_pause_but_not_a_frozen_rank(start_cluster):
    cluster = start_cluster(2, stall_timeout=16)
    with cluster.fault("gil-sample-0") as request_id:
        list(cluster.client.events(request_id))
    clock = ProbeFiles(cluster.stages.folder, "clock")
    cluster.stages.start("detokenizer", "clock", **clock.flags)
    with frozen(cluster.ranks[0]), frozen(cluster.ranks[1]):
        clock.wait_for_checks(12)
    cluster.probes[0].wait_for_checks(2)
    assert cluster.client.generate(**BODY)["state"] == "completed"

    cluster.ranks[1].send_signal(signal.SIGSTOP)
    assert cluster.ranks[0].wait(60) == 1
    assert "a rank has been silent for 4 s" in cluster.stages.log("rank 0")


def test_nothing_is_blamed_for_a_pause_of_the_whole_machine(hashed_model, redis_url, tmp_path):
    clock = ProbeFiles(tmp_path, "clock")
    settings = {"model": hashed_model, "redis_url": redis_url, "broker_address": f"ipc://{tmp_path}/nobody"}
    with ToyServer(tmp_path, stall_timeout=8) as server, Stages(tmp_path, port=0, **settings) as outside:
        outside.start("detokenizer", **clock.flags)
        streams = Streams(server)
        broker = server.child(server.pid("broker"))
        children = server.children()
        with streams.midway(server):
            with ExitStack() as paused:
                # The broker wakes first, to a socket that nobody has written to.
                for process in [server.process, *(child for child in children if child != broker)]:
                    paused.enter_context(frozen(process))
                clock.wait_for_checks(1)
                with frozen(broker):
                    clock.wait_for_checks(10)
                clock.wait_for_checks(1)
            streams.advance(server)
        streams.assert_unchanged()
        assert not any(map(is_gone, children)) and "Lost the" not in server.log
