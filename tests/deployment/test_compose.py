"""Runs each service's own command, environment and health check, with only places and the model changed."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from tests.support.processes import clean_environment, free_port
from tests.support.programs import program
from tests.support.waiting import wait_until
from tokenline import Client
from tokenline.runtime.subprocesses import die_with_parent
from tokenline.supervisor.private_redis import find_server

SCALED = ("tokenizer", "worker", "detokenizer")


def resolved(*files, **variables):
    command = [program("docker-compose"), *(f"--file={name}" for name in files), "config", "--format=json"]
    environment = clean_environment(**variables)
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment))[
        "services"
    ]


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


def test_the_services_make_a_server_when_scaled(tiny_model, tmp_path):
    services = resolved("compose.yaml", TOKENLINE_MODEL=str(tiny_model), TOKENLINE_WORKERS="2")
    port, redis_port, redis = free_port(), free_port(), Path(find_server())
    places = {
        "redis:6379": f"127.0.0.1:{redis_port}",
        "/run/tokenline": str(tmp_path),
        "0.0.0.0": "127.0.0.1",
        "redis-cli": f"{redis.with_name(redis.name.replace('server', 'cli'))} -p {redis_port}",
        "/tmp/ready": "ready",
    }

    def local(text):
        for theirs, ours in places.items():
            text = text.replace(theirs, ours)
        return {"python": sys.executable, "redis-server": str(redis)}.get(text, text)

    def healthy(folder):
        _, check = services[folder.name.rstrip("01")]["healthcheck"]["test"]
        return subprocess.run(local(check), shell=True, cwd=folder, capture_output=True).returncode == 0

    processes = {}
    with ExitStack() as stack:
        for name in sorted(services, key=lambda name: name != "redis"):
            environment = {key: local(value) for key, value in services[name].get("environment", {}).items()}
            command = list(map(local, services[name]["command"]))
            command += ["--port", str(redis_port), "--bind", "127.0.0.1"] if name == "redis" else []
            for copy in range(2 if name in SCALED else 1):
                (folder := tmp_path / f"{name}{copy}").mkdir()
                assert not healthy(folder)
                processes[folder] = subprocess.Popen(
                    command,
                    env=clean_environment(TOKENLINE_PORT=str(port), TOKENLINE_GRPC_PORT="0", **environment),
                    cwd=folder,
                    preexec_fn=die_with_parent(),
                )
                stack.enter_context(processes[folder])
                stack.callback(processes[folder].kill)
        wait_until(lambda: all(map(healthy, processes)), 120)
        client = Client(f"http://127.0.0.1:{port}")
        wait_until(lambda: len(client.status()["stages"]) == 8)
        log = list(client.stream(prompt="Hi", max_tokens=3, ignore_eos=True))
        assert [event["type"] for event in log] == ["accepted", "token", "token", "token", "done"]
        assert (tmp_path / "redis0" / "appendonlydir").exists()

        frozen = tmp_path / "worker0"
        processes[frozen].send_signal(signal.SIGSTOP)
        wait_until(lambda: os.utime(frozen / "ready", (0, 0)) or not healthy(frozen))
