"""Runs scripts/install-redis with stand-ins for the system's programs, and nothing else on its PATH."""

import subprocess

import pytest

from tests.support.processes import ROOT


def commands_run(folder, **exit_codes):
    log = folder / "log"
    log.touch()
    scripts = {"id": "echo 0"}
    for name, exit_code in exit_codes.items():
        program = name.replace("_", "-")
        scripts[program] = f'echo "{program} $*" >> {log}; exit {exit_code}'
    for program, script in scripts.items():
        (folder / program).write_text(f"#!/bin/sh\n{script}\n")
        (folder / program).chmod(0o755)
    subprocess.run(["/bin/sh", ROOT / "scripts/install-redis"], env={"PATH": str(folder)}, check=True)
    return log.read_text().splitlines()


@pytest.mark.parametrize(
    ("programs", "last_command"),
    [
        ({"systemctl": 0, "service": 0}, "systemctl disable --now redis-server"),
        ({"systemctl": 1, "service": 1}, "service redis-server stop"),
        ({}, "apt-get install -y redis-server"),
    ],
)
def test_the_service_that_debian_starts_is_stopped(programs, last_command, tmp_path):
    assert commands_run(tmp_path, apt_get=0, **programs)[-1] == last_command


def test_a_redis_that_was_there_is_left_alone(tmp_path):
    assert commands_run(tmp_path, redis_server=0, apt_get=0, systemctl=0, service=0) == []


def test_a_failed_install_fails(tmp_path):
    with pytest.raises(subprocess.CalledProcessError):
        commands_run(tmp_path, apt_get=1, systemctl=0)
