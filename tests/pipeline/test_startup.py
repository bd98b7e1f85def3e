"""What `tokenline serve` starts, and what it refuses."""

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
    """The one line that the command must print."""
    settings = {"port": 0, "grpc_port": 0, "data_dir": tmp_path / "data", **settings}
    result = tokenline("serve", *flags(**settings), env=clean_environment(HF_HUB_OFFLINE="1"))
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and not result.stdout
    return line


def test_a_missing_model_gets_one_line(tmp_path):
    assert "nobody/nothing" in refusal(tmp_path, model="nobody/nothing")
    assert "does not exist" in refusal(tmp_path, model=tmp_path / "absent")


def test_a_bad_value_gets_one_line(tmp_path):
    assert "--workers must be" in refusal(tmp_path, workers="many")


def test_a_folder_or_port_in_use_gets_one_line(toy_server, tmp_path):
    data_dir = toy_server.settings["data_dir"]
    assert "Another Tokenline" in refusal(tmp_path, model=toy_server.model, data_dir=data_dir)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "is taken" in refusal(tmp_path, port=taken.getsockname()[1])


def test_an_unreachable_redis_gets_one_line_without_its_password(hashed_model, tmp_path):
    line = refusal(tmp_path, model=hashed_model, redis_url=f"redis://:secret@127.0.0.1:{free_port()}")
    assert "Cannot use the Redis" in line and "secret" not in line


@pytest.mark.slow
def test_an_unsupported_architecture_gets_one_line(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "config.json").write_text(json.dumps({"model_type": "t5"}))
    assert "architecture t5" in refusal(tmp_path, model=folder)


@pytest.mark.parametrize(
    ("number", "exit_code"), [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 0)], ids=["kill", "ctrl-c"]
)
def test_no_child_outlives_a_supervisor_that_is_still_starting(hashed_model, tmp_path, number, exit_code):
    # The tokenizer waits for ever to read this, so start-up cannot end first.
    os.mkfifo(tmp_path / "template")
    server = Server(tmp_path, model=hashed_model, chat_template=tmp_path / "template").launch()
    wait_until(lambda: len(server.children()) >= 6)
    children = server.children()
    server.process.send_signal(number)
    wait_until(lambda: all(map(is_gone, children)), timeout=15)
    assert server.process.wait() == exit_code
    assert "is serving" not in server.log


def test_status_lists_every_process(server):
    stages = server.stages()
    roles = sorted(stage["role"] for stage in stages)
    assert roles == ["broker", "detokenizer", "gateway", "tokenizer", "worker"]
    assert {stage["pid"] for stage in stages} < {child.pid for child in server.children()}
    (worker,) = server.stages("worker")
    assert (worker["group"], worker["rank"]) == (0, 0)
    assert worker["weight_bytes"] > 0 and worker["kv_bytes"] > 0
    assert server.client.status()["deterministic"]


def test_only_the_worker_has_torch(server):
    def has_torch(process):
        return any("libtorch" in mapping.path for mapping in process.memory_maps())

    assert {child.pid for child in server.children() if has_torch(child)} == {server.pid("worker")}


def test_the_private_redis_is_durable_and_evicts_nothing(toy_server):
    config = toy_server.redis.config_get("appendonly", "maxmemory-policy")
    assert config == {"appendonly": "yes", "maxmemory-policy": "noeviction"}


def test_with_no_redis_the_install_command_is_given(monkeypatch, tmp_path):
    (tmp_path / "dnf").touch(mode=0o755)
    monkeypatch.setenv("PATH", os.fspath(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", os.fspath(tmp_path))
    with pytest.raises(StartupError, match="sudo dnf install valkey"):
        private_redis.find_server()
