"""A primary, a replica and a Sentinel, all with TLS and passwords."""

import subprocess
from contextlib import ExitStack, suppress

import pytest
import redis

from tests.support.processes import Stages, free_port
from tests.support.programs import program
from tests.support.streams import Streams
from tests.support.waiting import wait_until
from tokenline.errors import StartupError, Unavailable
from tokenline.runtime.subprocesses import die_with_parent
from tokenline.store.connection import Store
from tokenline.supervisor.private_redis import find_server


class Trio:
    def __init__(self, folder, stack):
        self.certificate, key = folder / "certificate.pem", folder / "key.pem"
        request = [
            "req",
            "-x509",
            "-newkey",
            "rsa:2048",
            "-nodes",
            "-subj",
            "/CN=test",
            "-addext",
            "subjectAltName=IP:127.0.0.1",
        ]
        command = [program("openssl"), *request, "-keyout", key, "-out", self.certificate]
        subprocess.run(command, check=True, capture_output=True)
        self.ports = {name: free_port() for name in ("primary", "replica", "sentinel")}
        primary = f"127.0.0.1 {self.ports['primary']}"
        common = [
            "bind 127.0.0.1",
            "port 0",
            "tls-replication yes",
            "tls-auth-clients no",
            f"tls-key-file {key}",
        ]
        common += [f"tls-{name}-file {self.certificate}" for name in ("cert", "ca-cert")]
        data = ["requirepass p@ss", "masterauth p@ss", 'save ""', "repl-diskless-sync-delay 0"]
        watching = [f"monitor main {primary} 1", "auth-pass main p@ss", "down-after-milliseconds main 1500"]
        own = {
            "primary": data,
            "replica": [*data, f"replicaof {primary}"],
            "sentinel": ["requirepass watch", *(f"sentinel {line}" for line in watching)],
        }
        self.processes = {}
        for name, port in self.ports.items():
            (home := folder / name).mkdir()
            (home / "redis.conf").write_text("\n".join([*common, f"tls-port {port}", *own[name], ""]))
            command = [find_server(), home / "redis.conf", *["--sentinel"] * (name == "sentinel")]
            self.processes[name] = subprocess.Popen(command, cwd=home, preexec_fn=die_with_parent())
            stack.enter_context(self.processes[name])
            stack.callback(self.processes[name].kill)
            wait_until(lambda name=name: self._settled(name))

    def _settled(self, name):
        password = "watch" if name == "sentinel" else "p@ss"
        options = {"ssl": True, "ssl_ca_certs": str(self.certificate), "protocol": 2, "password": password}
        with suppress(redis.RedisError), redis.Redis("127.0.0.1", self.ports[name], **options) as client:
            if name == "sentinel":
                return [one["master-link-status"] for one in client.sentinel_slaves("main")] == ["ok"]
            return client.info().get("master_link_status", "up") == "up"


@pytest.fixture
def trio(tmp_path):
    with ExitStack() as stack:
        yield Trio(tmp_path, stack)


def test_streams_go_on_through_a_failover(trio, tiny_model, tmp_path):
    # The first Sentinel listed is down.
    sentinels = f"127.0.0.1:{free_port()},127.0.0.1:{trio.ports['sentinel']}"
    url = f"rediss+sentinel://:p%40ss@{sentinels}/main/2?sentinel_password=watch&ssl_ca_certs={trio.certificate}"
    settings = {"model": tiny_model, "redis_url": url, "broker_address": f"ipc://{tmp_path}/broker"}
    with Stages(tmp_path, port=free_port(), grpc_port=0, threads=1, **settings) as stages:
        for module in ("gpu_workers", "broker", "gateway", "tokenizer_workers", "detokenizer"):
            stages.start(module)
        stages.wait_until_ready()
        streams = Streams(stages.url)
        streams.begin(stages.url)
        trio.processes["primary"].kill()
        assert streams.are_running()
        streams.assert_unchanged()
        assert "Redis is unavailable" in stages.log("broker")
        assert not any(
            secret in stages.log(name) for name in stages.processes for secret in ("p@ss", "p%40ss")
        )


def test_tls_checks_the_certificate(trio):
    url = f"rediss://:p%40ss@127.0.0.1:{trio.ports['primary']}"
    Store(f"{url}?ssl_ca_certs={trio.certificate}").ping()
    with pytest.raises(Unavailable, match="CERTIFICATE_VERIFY_FAILED"):
        Store(url).ping()


@pytest.mark.parametrize(
    ("ending", "cause"), [("", "has the form"), ("/main?ssl_ca_certs=x", "ssl_ca_certs cannot go with")]
)
def test_a_bad_sentinel_url_is_explained(ending, cause):
    with pytest.raises(StartupError, match=cause):
        Store(f"redis+sentinel://127.0.0.1:26379{ending}")
