"""A primary, a replica and a Sentinel, all with TLS and passwords."""

import subprocess
from contextlib import ExitStack, suppress

import pytest
import redis

from tests.support.processes import TOY_WORKER, Stages, free_port
from tests.support.programs import program
from tests.support.streams import Streams
from tests.support.waiting import wait_until
from tokenline.errors import StartupError, Unavailable
from tokenline.runtime.subprocesses import die_with_parent
from tokenline.store.connection import Store
from tokenline.supervisor.private_redis import find_server

PASSWORD = "p@ss"
QUOTED_PASSWORD = "p%40ss"
SENTINEL_PASSWORD = "watch"
DATA_CONFIG = [f"requirepass {PASSWORD}", f"masterauth {PASSWORD}", 'save ""', "repl-diskless-sync-delay 0"]


class RedisNodes:
    """Starts with the primary only."""

    def __init__(self, folder, stack):
        self.certificate = folder / "certificate.pem"
        self.ports = {}
        self.processes = {}
        self._key = folder / "key.pem"
        self._folder = folder
        self._stack = stack
        command = [program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
        command += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", self._key, "-out", self.certificate]
        subprocess.run(command, check=True, capture_output=True)
        self._start("primary", DATA_CONFIG)
        self._wait_until("primary", PASSWORD, lambda client: client.ping())

    def add_replica_and_sentinel(self):
        primary = f"127.0.0.1 {self.ports['primary']}"
        self._start("replica", [*DATA_CONFIG, f"replicaof {primary}"])
        self._wait_until("replica", PASSWORD, lambda client: client.info()["master_link_status"] == "up")
        sentinel_config = [
            f"requirepass {SENTINEL_PASSWORD}",
            f"sentinel monitor main {primary} 1",
            f"sentinel auth-pass main {PASSWORD}",
            "sentinel down-after-milliseconds main 1500",
        ]
        self._start("sentinel", sentinel_config, "--sentinel")

        def knows_the_replica(client):
            return [replica["master-link-status"] for replica in client.sentinel_slaves("main")] == ["ok"]

        self._wait_until("sentinel", SENTINEL_PASSWORD, knows_the_replica)

    def _start(self, name, config, *options):
        self.ports[name] = free_port()
        tls_config = [
            "bind 127.0.0.1",
            "port 0",
            f"tls-port {self.ports[name]}",
            "tls-replication yes",
            "tls-auth-clients no",
            f"tls-key-file {self._key}",
            f"tls-cert-file {self.certificate}",
            f"tls-ca-cert-file {self.certificate}",
        ]
        home = self._folder / name
        home.mkdir()
        (home / "redis.conf").write_text("\n".join([*tls_config, *config, ""]))
        command = [find_server(), home / "redis.conf", *options]
        self.processes[name] = subprocess.Popen(command, cwd=home, preexec_fn=die_with_parent())
        self._stack.enter_context(self.processes[name])
        self._stack.callback(self.processes[name].kill)

    def _wait_until(self, name, password, condition):
        options = {"ssl": True, "ssl_ca_certs": str(self.certificate), "protocol": 2, "password": password}

        def holds():
            with suppress(redis.RedisError), redis.Redis("127.0.0.1", self.ports[name], **options) as client:
                return condition(client)

        wait_until(holds, what=f"the {name}")


@pytest.fixture
def nodes(tmp_path):
    with ExitStack() as stack:
        yield RedisNodes(tmp_path, stack)


@pytest.mark.slow
def test_streams_go_on_through_a_failover(nodes, hashed_model, tmp_path):
    nodes.add_replica_and_sentinel()
    # The first Sentinel listed is down.
    sentinels = f"127.0.0.1:{free_port()},127.0.0.1:{nodes.ports['sentinel']}"
    query = f"sentinel_password={SENTINEL_PASSWORD}&ssl_ca_certs={nodes.certificate}"
    settings = {
        "model": hashed_model,
        "redis_url": f"rediss+sentinel://:{QUOTED_PASSWORD}@{sentinels}/main/2?{query}",
        "broker_address": f"ipc://{tmp_path}/broker",
    }
    with Stages(tmp_path, port=free_port(), grpc_port=0, **settings) as stages:
        for module in (TOY_WORKER, "broker", "gateway", "tokenizer_workers", "detokenizer"):
            stages.start(module)
        stages.wait_until_ready()
        streams = Streams(stages)
        with streams.midway(stages):
            nodes.processes["primary"].kill()
            nodes.processes["primary"].wait()
        streams.assert_unchanged()
        assert "Redis is unavailable" in stages.log("broker")
        for name in stages.processes:
            assert PASSWORD not in stages.log(name) and QUOTED_PASSWORD not in stages.log(name)


@pytest.mark.slow
def test_tls_checks_the_certificate(nodes):
    url = f"rediss://:{QUOTED_PASSWORD}@127.0.0.1:{nodes.ports['primary']}"
    Store(f"{url}?ssl_ca_certs={nodes.certificate}").ping()
    with pytest.raises(Unavailable, match="CERTIFICATE_VERIFY_FAILED"):
        Store(url).ping()


@pytest.mark.parametrize(
    ("ending", "cause"), [("", "has the form"), ("/main?ssl_ca_certs=x", "ssl_ca_certs cannot go with")]
)
def test_a_bad_sentinel_url_is_explained(ending, cause):
    with pytest.raises(StartupError, match=cause):
        Store(f"redis+sentinel://127.0.0.1:26379{ending}")
