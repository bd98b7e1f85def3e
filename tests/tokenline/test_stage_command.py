"""`tokenline stage ROLE`, as real processes."""

import signal
import subprocess
import sys

import psutil
import pytest

from tests.support import hashed_models
from tests.support.processes import (
    TOY_WORKER,
    Stages,
    clean_environment,
    flags,
    free_port,
    gated_environment,
    tokenline,
)
from tokenline import Client
from tokenline.runtime.subprocesses import die_with_parent

MODULES = {
    "gateway": "gateway",
    "broker": "broker",
    "tokenizer": "tokenizer_workers",
    "worker": "gpu_workers",
    "detokenizer": "detokenizer",
}


@pytest.fixture
def decoy_folder(tmp_path):
    """Has a package under each stage's name, none of which may run."""
    for module in MODULES.values():
        package = tmp_path / "decoys" / module
        package.mkdir(parents=True)
        (package / "__init__.py").write_text("raise SystemExit('a decoy ran')")
    return tmp_path / "decoys"


@pytest.mark.parametrize("arguments", [[], ["gpu_workers"], ["--port=1"]])
def test_a_wrong_or_missing_role_gets_the_list_of_roles(arguments):
    result = tokenline("stage", *arguments)
    error_line = result.stderr.splitlines()[-1]
    assert result.returncode == 2 and all(role in error_line for role in MODULES)


@pytest.mark.parametrize("role", MODULES)
def test_help_is_that_of_the_stage(role, decoy_folder):
    result = tokenline("stage", role, "--help", cwd=decoy_folder)
    assert result.returncode == 0 and result.stdout.startswith(f"usage: tokenline stage {role} ")
    assert "--ready-file" in result.stdout
    assert ("--rank" in result.stdout) == (role == "worker")
    assert ("--listen-fd" in result.stdout) == (role == "gateway")


@pytest.mark.parametrize(("flag", "exit_code"), [("--port=many", 78), ("--no-such-flag", 2)])
def test_it_fails_as_the_module_does(flag, exit_code):
    command = [sys.executable, "-m", "gpu_workers", flag]
    expected = subprocess.run(command, capture_output=True, text=True, env=clean_environment())
    result = tokenline("stage", "worker", flag)
    assert result.returncode == expected.returncode == exit_code and result.stderr == expected.stderr


@pytest.mark.parametrize("worker_module", [TOY_WORKER, pytest.param("gpu_workers", marks=pytest.mark.slow)])
def test_one_of_each_role_serves_and_stops_on_a_signal(worker_module, redis_url, tmp_path, decoy_folder):
    settings = {
        "model": hashed_models.write_model(tmp_path / "model", "llama"),
        "port": free_port(),
        "grpc_port": 0,
        "threads": 1,
        "redis_url": redis_url,
        "broker_address": f"tcp://127.0.0.1:{free_port()}",
    }
    program = ["tests.support.serve", TOY_WORKER] if worker_module == TOY_WORKER else ["tokenline"]
    with Stages(tmp_path, **settings) as stages:
        for role in MODULES:
            with (tmp_path / f"{role}.log").open("w") as log:
                stages.processes[role] = subprocess.Popen(
                    [sys.executable, "-m", *program, "stage", role, *flags(**settings)],
                    stdout=log,
                    stderr=log,
                    env=gated_environment(stages.steps),
                    cwd=decoy_folder,
                    preexec_fn=die_with_parent(),
                )
        stages.wait_until_ready()
        with Client(stages.url) as client:
            assert client.generate(prompt="Hi", max_tokens=3, ignore_eos=True)["state"] == "completed"
            pids = {stage["role"]: stage["pid"] for stage in client.status()["stages"]}

        # Each stage is the very process that was started, and a new interpreter with none of the CLI in it.
        assert pids == {role: process.pid for role, process in stages.processes.items()}
        for role, module in (MODULES | {"worker": worker_module}).items():
            assert psutil.Process(pids[role]).cmdline()[1:4] == ["-P", "-m", module]

        for role, process in stages.processes.items():
            process.send_signal(signal.SIGINT if role == "detokenizer" else signal.SIGTERM)
        exit_codes = {role: process.wait(60) for role, process in stages.processes.items()}
        assert exit_codes == dict.fromkeys(MODULES, 0)
