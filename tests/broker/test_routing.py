from dataclasses import replace

import pytest

from broker.dispatcher import Dispatcher
from broker.peers import Peer, Peers
from broker.records import read_record
from broker.request_state import RequestState
from tests.support.simulation import status_of
from tokenline.errors import ModelChanged, RequestLost
from tokenline.protocol.messages import Heartbeat, Refusal
from tokenline.runtime.settings import Settings
from tokenline.store.operations import Record, Summary


def two_workers():
    peers = Peers()
    peers.by_identity = {name: Peer(name, status_of("worker"), 0) for name in "ab"}
    return peers


def place(peers, prompt, priority=0):
    peer = peers.worker_for(prompt, priority)
    peer.take(RequestState(Summary("id", "", "interactive", priority, 0, 0, "", True), 0))
    return peer.identity


def test_unrelated_prompts_are_spread():
    peers = two_workers()
    assert [place(peers, [index] * 500) for index in range(4)] == list("abab")


def test_a_shared_prefix_stays_on_one_worker_until_it_is_full():
    peers = two_workers()
    assert [place(peers, [0] * 500 + [index]) for index in range(5)] == list("aaaab")


def test_background_work_leaves_room_for_interactive_work():
    peers = two_workers()
    for index in range(8):
        place(peers, [index], priority=10)
    assert (peers.room("worker", 10), peers.room("worker", 0)) == (0, 8)


def test_a_stage_with_another_model_is_refused_by_name():
    dispatcher = Dispatcher(Settings(), status_of("broker"), lambda: "token")
    dispatcher.receive("one", Heartbeat(status_of("worker"), (), 0), 0)
    dispatcher.receive("two", Heartbeat(replace(status_of("worker"), weights_fingerprint="other"), (), 0), 0)
    identity, refusal = dispatcher.outbox[-1]
    assert (
        identity == "two"
        and isinstance(refusal, Refusal)
        and "weights fingerprint is other" in refusal.reason
    )
    assert list(dispatcher.peers.by_identity) == ["one"]


@pytest.mark.parametrize(
    ("record", "error"),
    [
        (Record("1", b"", b"{}", "old", 0, []), ModelChanged),
        (Record("2", b"{}", None, "", 0, []), RequestLost),
        (Record("1", b"", b"{}", "new", 3, []), RequestLost),
    ],
)
def test_a_record_that_cannot_be_continued_faithfully_fails(record, error):
    with pytest.raises(error):
        read_record(record, "new")
