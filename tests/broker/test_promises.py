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


def tokenize(cluster, *request_ids):
    for request_id in request_ids:
        cluster.store.create(request_id, request=codec.to_json(Request(("Hi",))), max_queue=99)
    cluster.run()
    for request_id in request_ids:
        attempt = cluster.dispatcher.requests[request_id].attempt
        tokenized = wire.Tokenized(attempt, Job(((1,),), (9,), SamplingParams()))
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
        fingerprint_with(store, worker=replace(status_of("worker"), weights_fingerprint="weights-int8")),
        fingerprint_with(store, tokenizer=replace(status_of("tokenizer"), template_fingerprint="other")),
    ]
    monkeypatch.setattr(promises, "release_fingerprint", lambda: "next")
    others.append(fingerprint_with(store))
    assert len({None, plain, *others}) == 7


@pytest.mark.parametrize("change", [{"deterministic": False}, {"platform_fingerprint": "other"}], ids=str)
def test_workers_that_may_not_give_the_same_bits_promise_nothing(store, change):
    assert fingerprint_with(store, other=worker_with(**change)) is None


def test_a_mixed_fleet_shares_a_burst_and_runs_each_request_on_what_it_named(cluster):
    start_worker(cluster, "a")
    tokenize(cluster, *"123456")
    cluster.run()
    pairs = Counter(
        (logged_fingerprint(cluster, each.request_id), each.numerics) for each in cluster.assignments
    )
    assert list(pairs.values()) == [3, 3] and len(dict(pairs.keys())) == 2


def test_a_request_that_loses_its_numerics_before_any_output_says_so(cluster):
    tokenize(cluster, "r")
    kill_worker(cluster, "worker")
    start_worker(cluster, "b")
    cluster.run(heartbeats=30)
    assert placements(cluster) == [("r", "b", wire.NumericsChange("toy", "b"))]
