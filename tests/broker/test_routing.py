from dataclasses import replace

import pytest

from broker.dispatcher import Dispatcher
from broker.peers import Peer, Peers
from broker.request_state import RequestState
from broker.resume import read_record
from tests.support.simulation import status_of
from tokenline.errors import RequestLost
from tokenline.protocol import codec
from tokenline.protocol.messages import Heartbeat, Refusal
from tokenline.protocol.request import Job, SamplingParams
from tokenline.protocol.token_ids import CHOICE_FINISHED, pack_token_ids
from tokenline.runtime.settings import Settings
from tokenline.store.operations import Record, Summary, TokenPage


def two_workers():
    peers = Peers()
    peers.by_identity = {name: Peer(name, status_of("worker")) for name in "ab"}
    return peers


def route(peers, prompt, priority=0):
    peer = peers.select_worker(prompt, priority)
    summary = Summary(
        id="id",
        attempt="",
        queue_class="interactive",
        priority=priority,
        created=0,
        crashes=0,
        crashed_role="",
        tokenized=True,
    )
    peer.assign(RequestState(summary, epoch=0))
    return peer.identity


def test_unrelated_prompts_are_spread():
    peers = two_workers()
    assert [route(peers, [index] * 500) for index in range(4)] == list("abab")


def test_a_shared_prefix_stays_on_one_worker_until_it_is_full():
    peers = two_workers()
    assert [route(peers, [0] * 500 + [index]) for index in range(5)] == list("aaaab")


def test_background_work_leaves_slots_for_interactive_work():
    peers = two_workers()
    for index in range(8):
        route(peers, [index], priority=10)
    assert [(peer.is_full(10), peer.is_full(0)) for peer in peers.with_role("worker")] == [(True, False)] * 2


def test_a_stage_with_another_model_is_refused_by_name():
    dispatcher = Dispatcher(Settings(), status_of("broker"), lambda: "token")
    dispatcher.receive("one", Heartbeat(status_of("worker"), (), 0), 0)
    dispatcher.receive("two", Heartbeat(replace(status_of("worker"), weights_fingerprint="other"), (), 0), 0)
    identity, refusal = dispatcher.outbox[-1]
    assert identity == "two" and isinstance(refusal, Refusal)
    assert "weights fingerprint is other" in refusal.reason
    assert list(dispatcher.peers.by_identity) == ["one"]


STORED = Record(
    format="1",
    request=b"",
    job=codec.to_json(Job(prompts=((1,),), max_tokens=(4,), sampling=SamplingParams())),
    fingerprint="model",
    event_count=2,
    log_length=2,
)


def test_a_record_resumes_after_its_logged_tokens():
    job = Job(prompts=((1,),), max_tokens=(4,), sampling=SamplingParams(n=3))
    reader = read_record(STORED._replace(job=codec.to_json(job), event_count=5, log_length=5))
    reader.add_page(TokenPage(pack_token_ids([0, 7, 1, CHOICE_FINISHED, 2, 8]), is_last=False))
    assert reader.next_read("id", "attempt").offset == 24 and not reader.is_complete
    reader.add_page(TokenPage(pack_token_ids([0, 9]), is_last=True))
    assert reader.unfinished() == {0: pack_token_ids([7, 9]), 2: pack_token_ids([8])}
    assert reader.next_event == 6


@pytest.mark.parametrize("numbers", [[], [0, 7, 0, 7], [1, 7], [0, 7, 0]])
def test_packed_tokens_that_do_not_fit_the_log_fail(numbers):
    with pytest.raises(RequestLost):
        read_record(STORED).add_page(TokenPage(pack_token_ids(numbers), is_last=True))


@pytest.mark.parametrize(
    ("damage", "error"),
    [
        ({"format": "3"}, RequestLost),
        ({"event_count": 3}, RequestLost),
        ({"job": b"{}"}, RequestLost),
    ],
)
def test_a_record_that_cannot_be_resumed_faithfully_fails(damage, error):
    with pytest.raises(error):
        read_record(STORED._replace(**damage))
