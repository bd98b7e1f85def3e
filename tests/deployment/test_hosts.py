"""Two hosts, as network namespaces that are joined only to each other."""

import ctypes
import os
import secrets
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
import zmq

from tests.support.processes import TOY_WORKER, RedisServer, Stages, tokenline
from tests.support.programs import program, require
from tests.support.streams import Streams
from tests.support.waiting import wait_until
from tokenline import Client
from tokenline.protocol import codec
from tokenline.protocol.messages import Heartbeat, StageStatus
from tokenline.runtime.settings import Settings
from tokenline.runtime.sockets import _Keys, connect_to_broker

SECRET = "correct horse battery staple"
BROKER = "tcp://10.77.0.1:5555"


def ip(*arguments):
    subprocess.run([program("ip"), *arguments], check=True)


@pytest.fixture
def hosts():
    """Gives the far host's name, and a way to run a function on the near one."""
    require(os.geteuid() == 0, "root, for network namespaces")
    near, far = (f"tokenline-test-{secrets.token_hex(4)}" for _ in range(2))

    def enter():
        # A thread's namespace passes to the threads and processes that it starts.
        with open(f"/run/netns/{near}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0

    with ExitStack() as stack:
        for name in (near, far):
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
        ip("link", "add", "wire", "netns", near, "type", "veth", "peer", "wire", "netns", far)
        for number, name in enumerate((near, far), 1):
            ip("-n", name, "address", "add", f"10.77.0.{number}/24", "dev", "wire")
            for device in ("lo", "wire"):
                ip("-n", name, "link", "set", device, "up")
        pool = stack.enter_context(ThreadPoolExecutor(1, initializer=enter))
        yield far, lambda function: pool.submit(function).result()


@pytest.mark.slow
def test_a_stream_outlives_a_worker_that_is_cut_off(hosts, hashed_model, tmp_path):
    far, on_the_near_host = hosts
    settings = {"model": hashed_model, "broker_address": BROKER, "cluster_secret": SECRET, "stall_timeout": 8}
    on_the_far_host = [program("ip"), "netns", "exec", far]

    def scenario():
        with RedisServer(tmp_path) as redis, Stages(tmp_path, port=8000, **settings) as stages:
            for module in ("broker", "gateway", "tokenizer_workers", "detokenizer"):
                stages.start(module, redis_url=redis.url)
            stages.start(TOY_WORKER, "far worker", prefix=on_the_far_host)
            stages.start(
                "tokenizer_workers", "stranger", prefix=on_the_far_host, cluster_secret="not the right secret"
            )
            stages.wait_until_ready()
            client = Client(stages.url)
            streams = Streams(stages)

            def pids(role):
                return {stage["pid"] for stage in client.status()["stages"] if stage["role"] == role}

            with streams.midway(stages):
                ip("-n", far, "link", "set", "wire", "down")
                # The far worker goes on, into a connection that nobody has closed.
                stages.steps.allow(5)
                stages.start(TOY_WORKER, "near worker")
                wait_until(lambda: pids("worker") == {stages.processes["near worker"].pid})
            streams.assert_unchanged()
            assert "Recovering a request from that worker" in stages.log("broker")

            ip("-n", far, "link", "set", "wire", "up")
            wait_until(lambda: len(pids("worker")) == 2)
            stages.processes["near worker"].terminate()
            wait_until(lambda: pids("worker") == {stages.processes["far worker"].pid})
            streams.start(stages)
            streams.assert_unchanged()
            wait_until(lambda: "and its --cluster-secret" in stages.log("stranger"))
            assert pids("tokenizer") == {stages.processes["tokenizer_workers"].pid}

    on_the_near_host(scenario)


def test_only_the_secret_gets_an_answer_from_the_broker(redis_url, tmp_path):
    address = f"ipc://{tmp_path}/broker"

    def peer(secret):
        return connect_to_broker(Settings(broker_address=address, cluster_secret=secret), f"peer {secret}")

    # This one knows the broker's public key, which is no secret in CURVE.
    informed = zmq.Context.instance().socket(zmq.DEALER)
    informed.curve_publickey, informed.curve_secretkey = zmq.curve_keypair()
    informed.curve_serverkey = zmq.curve_public(_Keys(SECRET).broker)
    informed.linger = 0
    informed.connect(address)
    strangers = [peer(None), peer("another secret altogether"), informed]
    member = peer(SECRET)
    hello = b"", codec.encode(Heartbeat(StageStatus("gateway", 1, "host"), (), 0))
    with Stages(
        tmp_path, port=0, redis_url=redis_url, broker_address=address, cluster_secret=SECRET
    ) as stages:
        stages.start("broker")
        assert member.poll(60_000, zmq.POLLOUT)
        for _ in range(6):
            for socket in [*strangers, member]:
                # Once refused, a socket has no connection, and would block for ever.
                with suppress(zmq.Again):
                    socket.send_multipart(hello, zmq.NOBLOCK)
            assert member.poll(60_000) and len(codec.decode(member.recv()).cluster.stages) == 2
        assert not any(socket.poll(0) for socket in strangers)
    for socket in [*strangers, member]:
        socket.close()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--broker-address", BROKER], "needs --cluster-secret"),
        (["--broker-address=tcp://127.0.0.1"], "tcp://HOST:PORT"),
        (["--cluster-secret=hunter2"], "at least 16 characters"),
    ],
)
def test_an_unsafe_cluster_does_not_start(arguments, cause, hashed_model, tmp_path):
    result = tokenline("serve", "--model", hashed_model, "--port=0", "--data-dir", tmp_path, *arguments)
    assert result.returncode == 1 and cause in result.stderr and "hunter2" not in result.stderr
