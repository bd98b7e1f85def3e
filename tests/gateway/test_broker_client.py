"""The gateway's link, against a socket that stands for the broker."""

import argparse
import asyncio
import itertools
import tempfile
import time

import pytest
import uvloop
import zmq

from gateway.broker_client import BrokerClient
from tokenline.errors import Unavailable
from tokenline.protocol import codec
from tokenline.protocol.messages import Heartbeat, TokenizerCall, TokenizerResult
from tokenline.protocol.token_ids import pack_token_ids
from tokenline.runtime import broker_link
from tokenline.runtime.settings import Settings
from tokenline.runtime.sockets import listen_as_broker
from tokenline.runtime.stage import Stage

DEADLINE_SECONDS = 20


class CountingStage(Stage):
    """The link reports progress once for each turn of its loop."""

    turns = 0

    def report_progress(self):
        self.turns += 1


class FakeBroker:
    def __init__(self, settings):
        self.socket = listen_as_broker(settings)
        self.socket.rcvtimeo = 1000 * DEADLINE_SECONDS

    def wait_for(self, message_type, count=1):
        """Blocks, and gives the last."""
        deadline = time.monotonic() + DEADLINE_SECONDS
        while count:
            # Heartbeats keep the socket's own timeout from ever running out.
            assert time.monotonic() < deadline, f"No {message_type.__name__} came."
            self.gateway, _, payload = self.socket.recv_multipart()
            message = codec.decode(payload)
            if isinstance(message, message_type):
                count -= 1
        return message

    def answer(self, call, pending=False):
        result = TokenizerResult(call.call_id, token_ids=pack_token_ids([7]), pending=pending)
        self.socket.send_multipart([self.gateway, codec.encode(result)])


@pytest.fixture
def stage():
    # Not tmp_path, which can be too long for a socket's name.
    with tempfile.TemporaryDirectory() as folder:
        yield CountingStage(
            "gateway", Settings(broker_address=f"ipc://{folder}/broker"), argparse.Namespace()
        )


@pytest.fixture
def broker(stage):
    broker = FakeBroker(stage.settings)
    yield broker
    broker.socket.close()


@pytest.fixture
def run_connected(stage, broker):
    """Runs a coroutine function with a client that the broker has heard from."""
    client = BrokerClient(stage)

    async def main(scenario):
        listening = asyncio.create_task(client.listen())
        await asyncio.to_thread(broker.wait_for, Heartbeat)
        await asyncio.wait_for(scenario(client), DEADLINE_SECONDS)
        assert not listening.done()

    yield lambda scenario: uvloop.run(main(scenario))
    # The goodbye would end the context that other tests share. Its lock is what stops the heartbeats.
    client._link._lock.acquire()
    client._link._socket.close()


async def stop_waking_for_heartbeats(stage, monkeypatch):
    """From then on, only a message can wake the link."""
    monkeypatch.setattr(broker_link.BaseBrokerLink, "_milliseconds_until_heartbeat", lambda _: 3_600_000)
    monkeypatch.setattr(broker_link.BaseBrokerLink, "_send_heartbeat_if_due_locked", lambda _: None)
    turns = stage.turns
    while stage.turns == turns:
        await asyncio.sleep(0.01)


def test_waiting_for_a_tokenizer_does_not_spin(stage, broker, run_connected, monkeypatch):
    # The link also wakes whenever a heartbeat is due, however long this takes.
    heartbeats = itertools.count()
    encode = codec.encode

    def counting_encode(message):
        if isinstance(message, Heartbeat):
            next(heartbeats)
        return encode(message)

    monkeypatch.setattr(codec, "encode", counting_encode)

    async def scenario(client):
        result = asyncio.create_task(client.call_tokenizer("a"))
        call = await asyncio.to_thread(broker.wait_for, TokenizerCall)
        await asyncio.to_thread(broker.wait_for, Heartbeat, 2)
        broker.answer(call)
        assert (await result).token_ids == pack_token_ids([7])

    run_connected(scenario)
    assert stage.turns <= 5 * next(heartbeats)


def test_an_answer_wakes_the_link(stage, broker, run_connected, monkeypatch):
    async def scenario(client):
        await stop_waking_for_heartbeats(stage, monkeypatch)
        monkeypatch.setattr("gateway.broker_client._TOKENIZER_TIMEOUTS_SECONDS", [DEADLINE_SECONDS / 2])
        for _ in range(20):
            result = asyncio.create_task(client.call_tokenizer("a"))
            broker.answer(await asyncio.to_thread(broker.wait_for, TokenizerCall))
            await result

    run_connected(scenario)


def test_a_send_does_not_hide_an_answer_that_has_arrived(stage, broker, run_connected, monkeypatch):
    async def scenario(client):
        await stop_waking_for_heartbeats(stage, monkeypatch)
        monkeypatch.setattr("gateway.broker_client._TOKENIZER_TIMEOUTS_SECONDS", [DEADLINE_SECONDS / 2])
        result = asyncio.create_task(client.call_tokenizer("a"))
        broker.answer(await asyncio.to_thread(broker.wait_for, TokenizerCall))
        # Blocks the loop until the answer is in, and consumes the descriptor's edge as a send can.
        assert client._link._socket.poll(1000 * DEADLINE_SECONDS, zmq.POLLIN)
        client.notify_queued("request")
        await result

    run_connected(scenario)


def test_heartbeats_go_on_while_the_loop_is_busy(stage, broker, run_connected):
    async def scenario(client):
        turns = stage.turns
        broker.wait_for(Heartbeat, count=3)
        assert stage.turns == turns

    run_connected(scenario)


def record_calls(client, monkeypatch):
    """Those that the client sends from now on."""
    calls = []
    monkeypatch.setattr(client._link, "send", calls.append)
    return calls


def test_a_call_is_sent_again_only_after_silence(broker, run_connected, monkeypatch):
    async def scenario(client):
        monkeypatch.setattr("gateway.broker_client._TOKENIZER_TIMEOUTS_SECONDS", [1, DEADLINE_SECONDS])
        calls = record_calls(client, monkeypatch)
        result = asyncio.create_task(client.call_tokenizer("a"))
        for _ in range(30):
            await asyncio.sleep(0.05)
            broker.answer(calls[0], pending=True)
        assert len(calls) == 1 and not result.done()
        while len(calls) < 2:
            await asyncio.sleep(0.05)
        broker.answer(calls[1])
        assert not (await result).pending

    run_connected(scenario)


def test_a_key_has_one_large_call_at_a_time_and_no_other_call_waits_for_it(
    broker, run_connected, monkeypatch
):
    async def scenario(client):
        monkeypatch.setattr("gateway.broker_client._TOKENIZER_TIMEOUTS_SECONDS", [DEADLINE_SECONDS])
        calls = record_calls(client, monkeypatch)
        large = 1 << 20
        results = [
            asyncio.create_task(client.call_tokenizer(letter * size, tenant=tenant))
            for letter, size, tenant in [
                ("a", large, "1"),
                ("b", large, "1"),
                ("c", 1, "1"),
                ("d", large, "2"),
            ]
        ]
        await asyncio.sleep(0)
        assert [call.prompt[0] for call in calls] == ["a", "c", "d"]
        broker.answer(calls[0])
        while len(calls) < 4:
            await asyncio.sleep(0.01)
        for call in calls:
            broker.answer(call)
        await asyncio.gather(*results)

    run_connected(scenario)


def test_with_no_tokenizer_waiting_calls_do_not_each_wait_out_a_timeout(run_connected, monkeypatch):
    async def scenario(client):
        monkeypatch.setattr("gateway.broker_client._TOKENIZER_TIMEOUTS_SECONDS", [0.2])
        calls = record_calls(client, monkeypatch)
        errors = await asyncio.gather(
            *(client.call_tokenizer("a") for _ in range(100)), return_exceptions=True
        )
        assert all(isinstance(error, Unavailable) for error in errors) and len(calls) <= 16

    run_connected(scenario)


def test_heartbeats_carry_the_store_error(broker, run_connected):
    async def scenario(client):
        client.store_error = "OOM"
        while (await asyncio.to_thread(broker.wait_for, Heartbeat)).status.store_error != "OOM":
            pass

    run_connected(scenario)
