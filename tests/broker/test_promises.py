"""A request is accepted with a fingerprint, and then runs on what that stands for."""

import json
from collections import Counter
from dataclasses import replace

import pytest

from broker import promises
from tests.broker.test_dispatcher import Cluster, kill_worker, placements, start_worker
from tests.support.simulation import status_of
from tokenline.protocol import codec
from tokenline.protocol import messages as wire
from tokenline.protocol.request import Job, Request, SamplingParams
from tokenline.store import operations as op


@pytest.fixture
def cluster(store):
    return Cluster(store)


def tokenize(cluster, *request_ids, prompt=(1,), **sampling):
    for request_id in request_ids:
        cluster.store.create(request_id, request=codec.to_json(Request(("Hi",))), max_queue=99)
    cluster.run()
    for request_id in request_ids:
        attempt = cluster.dispatcher.requests[request_id].attempt
        tokenized = wire.Tokenized(attempt, Job((prompt,), (9,), SamplingParams(**sampling)))
        cluster.dispatcher.receive("tokenizer", tokenized, cluster.now)


def logged_fingerprint(cluster, request_id):
    return json.loads(cluster.store.run(op.Read(request_id, 1, 1)).events[0]).get("fingerprint")


def fingerprint_with(store, **statuses):
    store.redis.flushall()
    cluster = Cluster(store)
    cluster.statuses |= statuses
    tokenize(cluster, "r")
    cluster.run()
    assert len(cluster.assignments) == 1
    return logged_fingerprint(cluster, "r")


def worker_with(**changes):
    status = status_of("worker")
    return replace(status, worker=replace(status.worker, **changes))


def test_the_fingerprint_changes_with_all_that_decides_the_bits_and_nothing_else(store, monkeypatch):
    plain = fingerprint_with(store)
    assert fingerprint_with(store, other=worker_with(max_batch_size=99, kv_tokens=7)) == plain
    others = [
        fingerprint_with(store, worker=worker_with(numerics="other")),
        fingerprint_with(store, worker=worker_with(platform_fingerprint="other")),
        fingerprint_with(store, worker=worker_with(release_fingerprint="other")),
        fingerprint_with(store, worker=replace(status_of("worker"), weights_fingerprint="weights-int8")),
        fingerprint_with(store, tokenizer=replace(status_of("tokenizer"), template_fingerprint="other")),
    ]
    monkeypatch.setattr(promises, "release_fingerprint", lambda: "next")
    others.append(fingerprint_with(store))
    assert len({None, plain, *others}) == 8


@pytest.mark.parametrize("change", [{"deterministic": False}, {"release_fingerprint": "other"}], ids=str)
def test_workers_that_may_not_give_the_same_bits_promise_nothing(store, change):
    assert fingerprint_with(store, other=worker_with(**change)) is None


def test_a_mixed_fleet_shares_a_burst_by_capacity_and_runs_each_request_on_what_it_named(cluster):
    cluster.statuses["worker-larger"] = worker_with(numerics="a", max_batch_size=8)
    tokenize(cluster, *"123456")
    cluster.run()
    pairs = Counter(
        (logged_fingerprint(cluster, each.request_id), each.numerics) for each in cluster.assignments
    )
    assert sorted(pairs.values()) == [2, 4] and len(dict(pairs.keys())) == 2


def test_a_request_that_loses_its_numerics_before_any_output_says_so(cluster):
    tokenize(cluster, "r")
    kill_worker(cluster, "worker")
    start_worker(cluster, "b")
    cluster.run(heartbeats=30)
    assert placements(cluster) == [("r", "b", wire.NumericsChange("toy", "b"))]


def test_another_gpu_under_the_same_numerics_takes_no_request_silently(cluster):
    cluster.statuses["worker"] = worker_with(platform_fingerprint="first")
    cluster.run(heartbeats=30)
    tokenize(cluster, "r")
    cluster.statuses["worker-second"] = worker_with(platform_fingerprint="second")
    cluster.run()
    kill_worker(cluster, "worker")
    cluster.run(heartbeats=100)
    assert placements(cluster) == [("r", "toy+first", None)]
    cluster.run(heartbeats=25)
    assert placements(cluster)[1:] == [("r", "toy+second", wire.NumericsChange("toy+first", "toy+second"))]


def test_each_model_of_gpu_has_a_fingerprint_of_its_own(cluster):
    cluster.statuses["worker-second"] = worker_with(platform_fingerprint="second")
    tokenize(cluster, *"12")
    cluster.run()
    assert len({None, *(logged_fingerprint(cluster, each) for each in "12")}) == 3


def test_in_a_mixed_fleet_a_conversation_returns_to_the_worker_that_has_its_prefix(cluster):
    start_worker(cluster, "a")
    for request_id, prompt in {"other": (2,), "first": (1,) * 500, "second": (1,) * 600}.items():
        tokenize(cluster, request_id, prompt=prompt)
        cluster.run()
    assert [each.numerics for each in cluster.assignments] == ["toy", "a", "a"]


def fill_a_mixed_fleet_and_queue_more(cluster, **sampling):
    start_worker(cluster, "slow")
    for batch in (range(8), range(8, 16), range(16, 24)):
        tokenize(cluster, *map(str, batch), **sampling)
        cluster.run()


def test_a_slow_kind_of_worker_does_not_hold_up_the_queue(cluster):
    fill_a_mixed_fleet_and_queue_more(cluster)
    for _ in range(5):
        for each in cluster.assignments:
            if each.numerics == "toy":
                cluster.store.run(op.End(each.request_id))
        cluster.run(heartbeats=6)
    assert Counter(each.numerics for each in cluster.assignments) == {"toy": 20, "slow": 4}
    assert not any(each.numerics_change for each in cluster.assignments)


@pytest.mark.parametrize(
    "sampling", [{"top_logprobs": 0}, {"prompt_logprobs": 0}, {"return_token_ids": True}], ids=str
)
def test_evaluation_has_a_fingerprint_however_long_the_queue(cluster, sampling):
    fill_a_mixed_fleet_and_queue_more(cluster, **sampling)
    assert all(logged_fingerprint(cluster, str(index)) for index in range(24))
