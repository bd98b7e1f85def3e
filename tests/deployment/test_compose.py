"""Runs each service's command, environment and health check, changing only addresses and the model."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
import redis

from tests.support.processes import ROOT, clean_environment, free_port, frozen
from tests.support.programs import program
from tests.support.waiting import wait_until
from tokenline import Client
from tokenline.runtime.settings import Settings
from tokenline.runtime.stage import STAGE_MODULES
from tokenline.runtime.subprocesses import die_with_parent
from tokenline.supervisor.private_redis import find_server

pytestmark = pytest.mark.slow
SCALED = ("tokenizer", "worker", "detokenizer")


def resolved(*files, **variables):
    command = [program("docker-compose"), f"--env-file={os.devnull}", *(f"--file={name}" for name in files)]
    command += ["config", "--format=json"]
    config = subprocess.check_output(command, cwd=ROOT, env=clean_environment(**variables))
    return json.loads(config)["services"]


def published_ports(services):
    """By the port inside the container."""
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    return {port["target"]: int(port["published"]) for port in ports}


def start_order(services):
    dependencies = {name: service.get("depends_on", {}) for name, service in services.items()}
    return list(TopologicalSorter(dependencies).static_order())


def test_the_defaults_are_safe_and_the_stages_can_scale():
    services = resolved("compose.yaml", HF_TOKEN="")
    assert all(
        service["restart"] == "unless-stopped" and service["healthcheck"] for service in services.values()
    )
    assert not any(services[name].keys() & {"ports", "container_name"} for name in SCALED)
    assert services["gateway"]["environment"]["TOKENLINE_API_KEY"] == ""
    assert resolved("compose.yaml", TOKENLINE_WORKERS="3")["worker"]["scale"] == 3


def test_a_local_redis_keeps_its_port_and_every_port_can_be_set():
    plain = resolved("compose.yaml")
    assert published_ports(plain) == {8000: 8000, 8001: 8001, 6379: 6390}
    moved = resolved("compose.yaml", TOKENLINE_PORT="1", TOKENLINE_GRPC_PORT="2", TOKENLINE_REDIS_PORT="3")
    assert published_ports(moved) == {8000: 1, 8001: 2, 6379: 3}
    # Inside the container, the gateway stays where those ports lead.
    assert moved["gateway"]["environment"] == plain["gateway"]["environment"]


def test_the_gateway_can_drain_before_anything_that_it_needs_stops():
    services = resolved("compose.yaml")
    gateway = services["gateway"]
    assert gateway["depends_on"].keys() == services.keys() - {"gateway"}
    assert int(gateway["stop_grace_period"].removesuffix("s")) >= Settings().drain_timeout + 5


def test_no_stage_waits_for_another_to_be_ready():
    for service in resolved("compose.yaml").values():
        for name, dependency in service.get("depends_on", {}).items():
            assert dependency["condition"] == ("service_healthy" if name == "redis" else "service_started")


def test_a_restarted_worker_finds_its_weights_and_its_blocks():
    services = resolved("compose.yaml")
    worker = services["worker"]
    mounts = {volume["target"]: volume["source"] for volume in worker["volumes"]}
    kv_volume = mounts[worker["command"][worker["command"].index("--kv-cache-dir") + 1]]
    assert kv_volume in [volume["source"] for volume in services["broker"]["volumes"]]
    assert "XDG_CACHE_HOME=/models/" in (ROOT / "Dockerfile").read_text() and "/models" in mounts


def test_the_admin_override_has_one_launcher_and_checkpoints_for_all_who_read_them():
    services = resolved(
        "compose.yaml", "compose.admin.yaml", TOKENLINE_ADMIN_KEY="key", TOKENLINE_WORKERS="2"
    )
    worker = services["worker"]
    assert (worker["command"][2], worker["scale"]) == (STAGE_MODULES["launcher"], 1)
    assert worker["command"][3:] == resolved("compose.yaml")["worker"]["command"][3:]
    for name in ("gateway", *SCALED):
        assert {"/checkpoints", "/models"} <= {volume["target"] for volume in services[name]["volumes"]}
        assert services[name]["environment"]["TOKENLINE_ADMIN_KEY"] == "key"


def test_the_gpu_override_changes_only_the_worker():
    plain, gpu = resolved("compose.yaml"), resolved("compose.yaml", "compose.gpu.yaml")
    assert [name for name in plain if plain[name] != gpu[name]] == ["worker"]
    assert gpu["worker"]["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert gpu["worker"]["environment"] == plain["worker"]["environment"] | {"TOKENLINE_DEVICE": "cuda"}


class LocalServices:
    """Runs each container as a process in a folder of its own."""

    def __init__(self, services, root, stack):
        self.port = free_port()
        self.processes = {}
        self._services = services
        self._root = root
        self._stack = stack
        self._redis_port = free_port()
        redis_server = Path(find_server())
        redis_cli = redis_server.with_name(redis_server.name.replace("server", "cli"))
        self._programs = {"python": sys.executable, "redis-server": str(redis_server)}
        self._replacements = {
            "redis:6379": f"127.0.0.1:{self._redis_port}",
            "/run/tokenline": str(root),
            "/run/kv-cache": str(root / "kv-cache"),
            "0.0.0.0": "127.0.0.1",
            "redis-cli": f"{redis_cli} -p {self._redis_port}",
            "/tmp/ready": "ready",
        }

    def redis_setting(self, name):
        with redis.Redis(port=self._redis_port, decode_responses=True, protocol=2) as client:
            return client.config_get(name)[name]

    def folder(self, name, replica):
        folder = self._root / f"{name}{replica}"
        folder.mkdir(exist_ok=True)
        return folder

    def start(self, name, replica):
        service = self._services[name]
        variables = {key: self._localize(value) for key, value in service.get("environment", {}).items()}
        executable, *arguments = map(self._localize, service["command"])
        if name == "redis":
            arguments += ["--port", str(self._redis_port), "--bind", "127.0.0.1"]
        process = subprocess.Popen(
            [self._programs[executable], *arguments],
            env=clean_environment(TOKENLINE_PORT=str(self.port), TOKENLINE_GRPC_PORT="0", **variables),
            cwd=self.folder(name, replica),
            preexec_fn=die_with_parent(),
        )
        self.processes[name, replica] = self._stack.enter_context(process)
        self._stack.callback(process.kill)

    def is_healthy(self, name, replica):
        _, check = self._services[name]["healthcheck"]["test"]
        folder = self.folder(name, replica)
        return (
            subprocess.run(self._localize(check), shell=True, cwd=folder, capture_output=True).returncode == 0
        )

    def _localize(self, text):
        for in_container, local in self._replacements.items():
            text = text.replace(in_container, local)
        return text


def test_the_services_make_a_server_when_scaled(hashed_model, tmp_path):
    services = resolved("compose.yaml", TOKENLINE_MODEL=str(hashed_model), TOKENLINE_WORKERS="2")
    containers = [(name, 0) for name in start_order(services)]
    containers += [(name, 1) for name in SCALED]
    with ExitStack() as stack:
        local = LocalServices(services, tmp_path, stack)
        for container in containers:
            assert not local.is_healthy(*container)
            local.start(*container)
        for container in containers:
            wait_until(partial(local.is_healthy, *container), 120)
        client = Client(f"http://127.0.0.1:{local.port}")
        wait_until(lambda: len(client.status()["stages"]) == 8)
        log = list(client.stream(prompt="Hi", max_tokens=3, ignore_eos=True))
        assert [event["type"] for event in log] == ["accepted", "token", "token", "token", "done"]
        assert (local.folder("redis", 0) / "appendonlydir").exists()
        assert local.redis_setting("lazyfree-lazy-expire") == "yes"
        assert len(list((tmp_path / "kv-cache").iterdir())) == 2

        # As if long had passed: a running worker renews its file, and a frozen one does not.
        with frozen(local.processes["worker", 0]):
            for _ in range(2):
                for replica in range(2):
                    os.utime(local.folder("worker", replica) / "ready", (0, 0))
                wait_until(lambda: local.is_healthy("worker", 1))
            assert not local.is_healthy("worker", 0)
