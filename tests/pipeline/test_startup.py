import json
import os
import shutil
import signal
import socket

import pytest

from tests.support.processes import Server, clean_environment, flags, free_port, is_gone, tokenline
from tests.support.waiting import wait_until
from tokenline.errors import StartupError
from tokenline.supervisor import private_redis


def refusal(tmp_path, **settings):
    settings = {"port": 0, "grpc_port": 0, "data_dir": tmp_path / "data", **settings}
    result = tokenline("serve", *flags(**settings), env=clean_environment(HF_HUB_OFFLINE="1"))
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and not result.stdout
    return line


def test_each_common_mistake_gets_one_line(tiny_model, server, tmp_path):
    assert "nobody/nothing" in refusal(tmp_path, model="nobody/nothing")
    assert "does not exist" in refusal(tmp_path, model=tmp_path / "absent")
    assert "--workers must be" in refusal(tmp_path, workers="many")
    assert "Another Tokenline" in refusal(tmp_path, model=tiny_model, data_dir=server.settings["data_dir"])
    line = refusal(tmp_path, model=tiny_model, redis_url=f"redis://:secret@127.0.0.1:{free_port()}")
    assert "Cannot use the Redis" in line and "secret" not in line
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "is taken" in refusal(tmp_path, port=taken.getsockname()[1])


def test_an_unsupported_architecture_gets_one_line(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "config.json").write_text(json.dumps({"model_type": "t5"}))
    assert "architecture t5" in refusal(tmp_path, model=folder)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_no_child_outlives_a_launcher_that_is_still_loading(tiny_model, tmp_path, number):
    server = Server(tmp_path, model=tiny_model).launch()
    wait_until(lambda: len(server.children()) >= 6)
    children = server.children()
    server.process.send_signal(number)
    wait_until(lambda: all(map(is_gone, children)), timeout=5)
    assert server.process.wait() == (0 if number == signal.SIGINT else -number)


def test_status_lists_every_process(server):
    stages = server.stages()
    assert sorted(stage["role"] for stage in stages) == [
        "broker",
        "detokenizer",
        "gateway",
        "tokenizer",
        "worker",
    ]
    assert {stage["pid"] for stage in stages} < {child.pid for child in server.children()}
    (worker,) = server.stages("worker")
    assert (worker["group"], worker["rank"]) == (0, 0) and worker["weight_bytes"] > 0 < worker["kv_bytes"]
    assert server.client.status()["deterministic"]
    assert server.redis.config_get("appendonly", "maxmemory-policy") == {
        "appendonly": "yes",
        "maxmemory-policy": "noeviction",
    }


def test_only_the_worker_has_torch(server):
    with_torch = {
        child.pid for child in server.children() if any("libtorch" in m.path for m in child.memory_maps())
    }
    assert with_torch == {server.pid("worker")}


def test_with_no_redis_the_install_command_is_given(monkeypatch, tmp_path):
    (tmp_path / "dnf").touch(mode=0o755)
    monkeypatch.setenv("PATH", os.fspath(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", os.fspath(tmp_path))
    with pytest.raises(StartupError, match="sudo dnf install valkey"):
        private_redis.find_server()
