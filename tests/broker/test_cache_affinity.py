"""Where recovered requests go, and how long they wait for a dead worker's successor."""

from dataclasses import replace

import pytest

from tests.support.dispatcher_cluster import Cluster
from tests.support.simulation import status_of
from tokenline.protocol import messages as wire
from tokenline.store import operations as op


def start_worker(cluster, identity, cache_id, prefill_seconds=4, outlives=True):
    status = status_of("worker")
    worker = replace(
        status.worker,
        kv_cache_id=cache_id,
        kv_cache_outlives_worker=outlives,
        kv_tokens_used=int(100 * prefill_seconds),
        estimated_prefill_rate=100,
    )
    cluster.statuses[identity] = replace(status, worker=worker)


def running_on_a(store, **worker):
    """With one request on the cache `a`, and an idle worker that would otherwise be chosen."""
    cluster = Cluster(store)
    del cluster.statuses["worker"]
    start_worker(cluster, "worker-a", "a", **worker)
    cluster.submit("r")
    cluster.submit("neighbour")
    cluster.run()
    start_worker(cluster, "worker-b", "b")
    cluster.run()
    cluster.assignments.clear()
    return cluster


def kill(cluster, identity, crashed=True):
    del cluster.statuses[identity]
    cluster.dispatcher.remove_peer(identity, crashed)


def placements(cluster):
    return {each.request_id: each.worker for each in cluster.assignments}


def test_requests_wait_for_the_successor_and_hold_up_no_other(store):
    cluster = running_on_a(store)
    kill(cluster, "worker-a")
    cluster.submit("new")
    cluster.run(heartbeats=8)
    assert placements(cluster) == {"new": "worker-b"}
    start_worker(cluster, "worker-a2", "a")
    cluster.run(heartbeats=1)
    assert placements(cluster) == {"new": "worker-b", "r": "worker-a2", "neighbour": "worker-a2"}


def test_a_successor_that_joins_before_the_death_is_noticed_is_not_waited_for(store):
    cluster = running_on_a(store)
    start_worker(cluster, "worker-a2", "a")
    cluster.run(heartbeats=1)
    kill(cluster, "worker-a")
    cluster.run(heartbeats=1)
    assert placements(cluster) == {"r": "worker-a2", "neighbour": "worker-a2"}


@pytest.mark.parametrize("is_noticed_first", [True, False])
def test_a_successor_that_found_no_cache_ends_the_wait(store, is_noticed_first):
    cluster = running_on_a(store)
    if is_noticed_first:
        kill(cluster, "worker-a")
    start_worker(cluster, "worker-new", "new")
    cluster.run(heartbeats=1)
    if not is_noticed_first:
        kill(cluster, "worker-a")
    cluster.run(heartbeats=1)
    assert len(placements(cluster)) == 2


@pytest.mark.parametrize(("prefill_seconds", "heartbeats"), [(4, 16), (3600, 40)])
def test_the_wait_is_no_longer_than_the_prefill_or_half_the_stall_timeout(store, prefill_seconds, heartbeats):
    cluster = running_on_a(store, prefill_seconds=prefill_seconds)
    kill(cluster, "worker-a")
    cluster.run(heartbeats - 1)
    assert not cluster.assignments
    cluster.run(1)
    assert set(placements(cluster).values()) == {"worker-b"}


@pytest.mark.parametrize(
    ("worker", "crashed"), [({"prefill_seconds": 0.5}, True), ({"outlives": False}, True), ({}, False)]
)
def test_nothing_waits_for_blocks_that_are_few_or_gone(store, worker, crashed):
    cluster = running_on_a(store, **worker)
    kill(cluster, "worker-a", crashed)
    cluster.run(heartbeats=1)
    assert placements(cluster) == {"r": "worker-b", "neighbour": "worker-b"}


def test_a_waiting_request_can_be_cancelled(store):
    cluster = running_on_a(store)
    kill(cluster, "worker-a")
    cluster.run()
    store.run(op.End("r", '{"type": "done", "state": "cancelled"}', ""))
    cluster.run()
    start_worker(cluster, "worker-a2", "a")
    cluster.run()
    assert placements(cluster) == {"neighbour": "worker-a2"}


def test_after_a_detokenizer_dies_requests_return_to_their_worker(store):
    cluster = running_on_a(store)
    cluster.dispatcher.remove_peer("detokenizer")
    cluster.run()
    assert placements(cluster) == {"r": "worker-a", "neighbour": "worker-a"}


def test_a_new_broker_learns_from_the_workers_where_requests_ran(store):
    old = running_on_a(store)
    attempts = tuple(each.attempt for each in old.dispatcher.requests.values())
    new = Cluster(store, name="new")
    del new.statuses["worker"]
    start_worker(new, "worker-b", "b")
    new.run(heartbeats=1)
    new.dispatcher.receive("worker-a", wire.Heartbeat(old.statuses["worker-a"], attempts, 0), new.now)
    new.run(heartbeats=1)
    assert placements(new) == {"r": "worker-a", "neighbour": "worker-a"}


def test_a_successor_gets_the_prompts_that_its_cache_has_seen(store):
    cluster = running_on_a(store)
    peers, prompt = cluster.dispatcher.peers, range(2000)
    assert peers.select_worker(prompt, 0, kv_cache_id="a").identity == "worker-a"
    kill(cluster, "worker-a")
    start_worker(cluster, "worker-a2", "a")
    cluster.run()
    assert peers.select_worker(prompt, 0).identity == "worker-a2"
