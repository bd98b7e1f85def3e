"""The dispatcher on real Redis, with the test playing every other stage."""

from dataclasses import replace
from itertools import count

import pytest

from broker.isolation import MAX_REPRIEVES, PROGRESS_HEARTBEATS
from broker.resume import TOKENS_PER_PAGE
from tests.support.clocked_store import TOKEN
from tests.support.dispatcher_cluster import Cluster
from tests.support.simulation import status_of
from tokenline.protocol import codec
from tokenline.protocol import messages as wire
from tokenline.protocol.request import Job, Request, SamplingParams
from tokenline.store import operations as op


@pytest.fixture
def cluster(store):
    return Cluster(store)


def test_a_broker_that_was_paused_declares_nobody_lost(cluster):
    cluster.run()
    cluster.dispatcher.advance(cluster.now + 60)
    assert len(cluster.dispatcher.peers.by_identity) == 3


def test_a_stage_that_stays_silent_is_lost(cluster):
    cluster.run()
    del cluster.statuses["worker"]
    cluster.run(heartbeats=22)
    assert cluster.dispatcher.peers.missing_roles() == ("worker",)


def test_recovery_reads_packed_tokens_in_pages_and_never_the_log(cluster):
    cluster.submit("r")
    cluster.store.run(op.Begin("r", "first", "broker"))
    for _ in range(40):
        cluster.store.log("r", [TOKEN] * 1000)
    cluster.store.redis.config_resetstat()
    cluster.run()
    (assignment,) = cluster.assignments
    assert (len(assignment.unfinished[0]), assignment.next_event) == (4 * 40_000, 40_002)
    assert (
        sum(isinstance(each, op.ReadTokens) for each in cluster.operations) == 1 + 40_000 // TOKENS_PER_PAGE
    )
    assert "cmdstat_xrange" not in cluster.store.redis.info("commandstats")


def test_a_request_gives_back_its_slots_as_its_sequences_finish(cluster):
    cluster.submit("first", n=4)
    cluster.submit("second", n=4)
    cluster.run()
    assert cluster.running() == {"first"}
    cluster.progress["first"] = 1
    cluster.run()
    assert cluster.running() == {"first", "second"}


def test_requests_that_wait_for_an_adapter_lend_their_slots(cluster):
    def report(set_aside):
        heartbeat = wire.Heartbeat(cluster.statuses["worker"], (), 0, set_aside=set_aside)
        cluster.dispatcher.receive("worker", heartbeat, cluster.now)
        cluster.dispatcher.advance(cluster.now)

    cluster.submit("waiting", n=4)
    cluster.run()
    cluster.submit("younger", n=4)
    cluster.run()
    assert cluster.running() == {"waiting"}
    report((cluster.dispatcher.requests["waiting"].attempt,))
    cluster.run()
    assert cluster.running() == {"waiting", "younger"}


def crashes_until_it_fails(cluster, heartbeats_between):
    cluster.submit("r", best_of=2)
    cluster.progress["r"] = 2
    for crashes in count():
        cluster.run(heartbeats_between)
        if cluster.store.state("r") == "failed":
            assert cluster.store.error("r")["code"] == "request_crashed"
            return crashes
        cluster.dispatcher.remove_peer("detokenizer")


def test_work_that_logs_nothing_is_progress_but_not_for_ever(cluster):
    assert crashes_until_it_fails(cluster, PROGRESS_HEARTBEATS + 2) == MAX_REPRIEVES + 3


def test_a_request_that_crashes_a_stage_at_once_gets_no_reprieve(cluster):
    assert crashes_until_it_fails(cluster, PROGRESS_HEARTBEATS - 1) == 3


def test_progress_ends_an_isolation_that_others_wait_for(cluster):
    cluster.submit("suspect", best_of=2)
    for _ in range(2):
        cluster.run()
        cluster.dispatcher.remove_peer("detokenizer")
    cluster.run()
    cluster.submit("other")
    cluster.run()
    assert cluster.running() == {"suspect"}
    cluster.progress["suspect"] = 2
    cluster.run(PROGRESS_HEARTBEATS)
    assert cluster.running() == {"suspect", "other"}


def test_a_detokenizer_that_cannot_write_gets_no_work_and_the_request_ends(cluster):
    cluster.statuses["detokenizer"] = wire.StageStatus("detokenizer", 0, "host", store_error="Redis says no")
    cluster.submit("r")
    cluster.run(heartbeats=130)
    assert not cluster.assignments
    error = cluster.store.error("r")
    assert error["code"] == "unavailable" and "Redis says no" in error["message"]


def test_small_requests_that_prove_slow_to_tokenize_give_up_their_slots(cluster):
    for index in range(12):
        cluster.store.create(str(index), request=codec.to_json(Request(("Hi",))), max_queue=99)
    cluster.run()
    assert len(cluster.running()) == 8
    held = tuple(cluster.dispatcher.requests[request_id].attempt for request_id in cluster.running())
    cluster.dispatcher.receive("tokenizer", wire.Heartbeat(status_of("tokenizer"), held, 0), cluster.now)
    cluster.run()
    assert len(cluster.running()) == 12


def start_worker(cluster, numerics, **changes):
    cluster.statuses[f"worker-{numerics}"] = replace(status_of("worker", numerics), **changes)


def kill_worker(cluster, identity):
    del cluster.statuses[identity]
    cluster.dispatcher.remove_peer(identity)


def log_a_token(cluster, request_id, fingerprint="tokenizer-weights", numerics=""):
    cluster.submit(request_id)
    cluster.store.run(op.Begin(request_id, "first", "broker"))
    cluster.store.log(request_id, [TOKEN], origin=(fingerprint, numerics))


@pytest.fixture
def mixed(cluster):
    """The only worker with a request's numerics has just died, and one with others is up."""
    start_worker(cluster, "a")
    cluster.run(heartbeats=30)
    log_a_token(cluster, "r", numerics="a")
    cluster.run()
    kill_worker(cluster, "worker-a")
    cluster.assignments.clear()
    return cluster


def placements(cluster):
    return [(each.request_id, each.numerics, each.numerics_change) for each in cluster.assignments]


def test_a_request_waits_for_its_numerics_to_restart_and_holds_up_no_other(mixed):
    mixed.submit("other")
    mixed.run(heartbeats=100)
    assert placements(mixed) == [("other", "toy", None)]
    assert sum(isinstance(each, op.Begin) for each in mixed.operations) == 2
    start_worker(mixed, "a")
    mixed.run()
    assert placements(mixed)[1:] == [("r", "a", None)]


def test_it_moves_when_they_do_not_come_back(mixed, caplog):
    mixed.run(heartbeats=125)
    assert placements(mixed) == [("r", "toy", wire.NumericsChange("a", "toy"))]
    assert "goes on with the numerics toy, since no worker has a" in caplog.text


def test_it_moves_at_once_when_a_new_kind_of_worker_takes_their_place(mixed):
    start_worker(mixed, "b")
    mixed.run()
    assert [each.numerics_change.old for each in mixed.assignments] == ["a"]


def test_a_kind_of_worker_that_left_long_ago_is_new_again(mixed):
    mixed.run(heartbeats=125)
    start_worker(mixed, "b")
    mixed.run()
    log_a_token(mixed, "second", numerics="b")
    mixed.run()
    kill_worker(mixed, "worker-b")
    mixed.assignments.clear()
    start_worker(mixed, "a")
    mixed.run()
    assert [each.numerics_change.old for each in mixed.assignments if each.request_id == "second"] == ["b"]


def test_a_request_that_waits_for_its_numerics_can_be_cancelled(mixed):
    mixed.run()
    mixed.store.run(op.End("r"))
    mixed.run(heartbeats=125)
    assert not mixed.assignments and not mixed.dispatcher.requests


def test_a_new_broker_waits_to_hear_from_every_worker(cluster):
    log_a_token(cluster, "r", numerics="a")
    log_a_token(cluster, "upgraded", numerics="gone")
    cluster.run()
    start_worker(cluster, "a")
    cluster.run()
    assert placements(cluster) == [("r", "a", None)]
    cluster.run(heartbeats=20)
    assert cluster.assignments[1].numerics_change.old == "gone"


@pytest.mark.parametrize(
    ("stored", "served", "outcome"),
    [
        ("t-w-bfloat16", "t-w-bfloat16", "other bits"),
        ("t-w-int8", "t-w-int8", "other bits"),
        ("t-w-float32", "t-w-bfloat16", "other bits"),
        ("t-w-bfloat16", "t-w-float16", "other bits"),
        ("t-w-bfloat16", "t-w-int8", "model_changed"),
        ("t-w-int8", "t-w-bfloat16", "model_changed"),
        ("t-other-float32", "t-w-bfloat16", "model_changed"),
        ("other-w-bfloat16", "t-w-bfloat16", "model_changed"),
    ],
)
def test_a_fingerprint_in_format_1(cluster, stored, served, outcome):
    cluster.statuses["worker"] = replace(status_of("worker"), format_1_fingerprint=served)
    log_a_token(cluster, "r", fingerprint=stored)
    cluster.run()
    if outcome == "model_changed":
        assert cluster.store.error("r")["code"] == outcome
    else:
        assert placements(cluster) == [("r", "toy", wire.NumericsChange(None, "toy"))]


def test_a_request_is_not_accepted_by_workers_that_came_while_it_was_tokenized(cluster):
    request = Request(("Hi",), model="old", files_fingerprint="tokenizer-weights")
    cluster.store.create("r", request=codec.to_json(request))
    cluster.run()
    kill_worker(cluster, "worker")
    start_worker(cluster, "toy", model="new", weights_fingerprint="other")
    cluster.run()
    tokenized = wire.Tokenized(cluster.dispatcher.requests["r"].attempt, Job(((1,),), (9,), SamplingParams()))
    cluster.dispatcher.receive("tokenizer", tokenized, cluster.now)
    cluster.run()
    assert cluster.store.error("r")["message"] == "The request is for old, and the workers run new."
