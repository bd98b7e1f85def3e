"""Runs each service's command, environment and health check, changing only addresses and the model."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

from tests.support.processes import ROOT, clean_environment, free_port, frozen
from tests.support.programs import program
from tests.support.waiting import wait_until
from tokenline import Client
from tokenline.runtime.subprocesses import die_with_parent
from tokenline.supervisor.private_redis import find_server

pytestmark = pytest.mark.slow
SCALED = ("tokenizer", "worker", "detokenizer")


def resolved(*files, **variables):
    command = [program("docker-compose"), *(f"--file={name}" for name in files), "config", "--format=json"]
    config = subprocess.check_output(command, cwd=ROOT, env=clean_environment(**variables))
    return json.loads(config)["services"]


def test_the_defaults_are_safe_and_the_stages_can_scale():
    services = resolved("compose.yaml", HF_TOKEN="")
    assert all(
        service["restart"] == "unless-stopped" and service["healthcheck"] for service in services.values()
    )
    ports = {
        (port["host_ip"], port["target"])
        for service in services.values()
        for port in service.get("ports", [])
    }
    assert ports == {("127.0.0.1", 8000), ("127.0.0.1", 8001), ("127.0.0.1", 6379)}
    assert not any(services[name].keys() & {"ports", "container_name"} for name in SCALED)
    assert services["gateway"]["environment"]["TOKENLINE_API_KEY"] == ""
    assert resolved("compose.yaml", TOKENLINE_WORKERS="3")["worker"]["scale"] == 3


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
            "0.0.0.0": "127.0.0.1",
            "redis-cli": f"{redis_cli} -p {self._redis_port}",
            "/tmp/ready": "ready",
        }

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
    containers = [(name, 0) for name in sorted(services, key=lambda name: name != "redis")]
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

        # As if long had passed: a running worker renews its file, and a frozen one does not.
        with frozen(local.processes["worker", 0]):
            for _ in range(2):
                for replica in range(2):
                    os.utime(local.folder("worker", replica) / "ready", (0, 0))
                wait_until(lambda: local.is_healthy("worker", 1))
            assert not local.is_healthy("worker", 0)
