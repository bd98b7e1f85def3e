"""Ready means that the broker has welcomed the stage."""

import argparse
import tempfile
from dataclasses import replace

import pytest

from tests.support.probe_files import ProbeFiles
from tests.support.processes import Stages, frozen
from tests.support.waiting import wait_until
from tokenline.protocol import codec
from tokenline.protocol.messages import Welcome
from tokenline.runtime import broker_link
from tokenline.runtime.settings import Settings
from tokenline.runtime.sockets import listen_as_broker
from tokenline.runtime.stage import Stage


class LinkedStage:
    """A stage's link in this process, and a socket that stands for the broker."""

    def __init__(self, folder):
        settings = Settings(broker_address=f"ipc://{folder}/broker")
        self.broker = listen_as_broker(settings)
        self.stage = Stage("detokenizer", settings, argparse.Namespace())
        self.stage.report_progress = lambda: None
        self.status = self.stage.status()
        self.link = broker_link.BrokerLink(self.stage, lambda: self.status)
        self.turn_until(lambda: self.broker.poll(0))

    def turn_until(self, condition):
        wait_until(lambda: self.link.receive(wait=False) is not None and condition())

    def welcome(self):
        self.broker.send_multipart([self.link.identity.encode(), codec.encode(Welcome(1))])
        wait_until(lambda: self.link.receive(wait=True))


@pytest.fixture
def linked():
    # Not tmp_path, which can be too long for a socket's name.
    with tempfile.TemporaryDirectory() as folder:
        linked = LinkedStage(folder)
        linked.broker.recv_multipart()
        yield linked
        # The lock is what stops the heartbeats.
        linked.link._lock.acquire()
        linked.link._socket.close()
        linked.broker.close()


def test_only_a_welcomed_stage_that_can_write_is_ready(linked, monkeypatch):
    monkeypatch.setattr(broker_link, "_WELCOME_SECONDS", 3600)
    assert not linked.stage.is_ready()
    linked.welcome()
    assert linked.stage.is_ready()
    for store_error in ("OOM command not allowed", ""):
        linked.status = replace(linked.status, store_error=store_error)
        linked.link.receive(wait=False)
        assert linked.stage.is_ready() == (not store_error)


def test_a_long_step_keeps_a_stage_ready_only_while_the_broker_is_there(linked):
    linked.welcome()
    linked.link._welcome_expires_at = 0
    for _ in range(2):
        linked.broker.recv_multipart()
        assert linked.stage.is_ready()
    linked.broker.close()
    wait_until(lambda: not linked.stage.is_ready())


@pytest.mark.slow
def test_ready_files_follow_the_broker(hashed_model, redis_url, tmp_path):
    settings = {"model": hashed_model, "redis_url": redis_url, "broker_address": f"ipc://{tmp_path}/broker"}
    probes = {name: ProbeFiles(tmp_path, name) for name in ("gateway", "detokenizer", "broker", "standby")}
    joiners = [probes["gateway"], probes["detokenizer"]]
    with Stages(tmp_path, port=0, grpc_port=0, **settings) as stages:
        for module in ("gateway", "detokenizer"):
            stages.start(module, **probes[module].flags)
        for joiner in joiners:
            joiner.wait_for_checks(4)
            assert not joiner.ready.exists()

        stages.start("broker", **probes["broker"].flags)
        wait_until(lambda: all(each.ready.exists() for each in [probes["broker"], *joiners]))
        with frozen(stages.processes["broker"]):
            wait_until(lambda: not any(joiner.is_ready() for joiner in joiners))
        wait_until(lambda: all(joiner.is_ready() for joiner in joiners))

        stages.start("broker", "standby", **probes["standby"].flags)
        probes["standby"].wait_for_checks(3)
        assert not probes["standby"].ready.exists()
