"""Installs into a new environment outside the checkout. It borrows only the dependencies from this one."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.processes import Server

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_serves_on_the_native_kernels(source, tiny_model, tmp_path, monkeypatch):
    repository, environment = tmp_path / "repository", tmp_path / "environment"
    shutil.copytree(ROOT, repository, ignore=shutil.ignore_patterns(".*", "build", "__pycache__"))
    monkeypatch.chdir(tmp_path)
    if source == "git":
        for words in ("init -q", "add .", "-c user.name=test -c user.email=test@localhost commit -qm test"):
            run("git", *words.split(), cwd=repository)
        requirement = f"git+{repository.as_uri()}"
    else:
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-q", repository)
        (requirement,) = tmp_path.glob("tokenline-*.whl")
    run(sys.executable, "-m", "venv", environment)
    run(environment / "bin/pip", "install", "--no-deps", "-q", requirement)
    shutil.rmtree(repository)
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    server = Server(tmp_path, model=tiny_model)
    server.program = [environment / "bin/tokenline"]
    with server:
        (worker,) = server.stages("worker")
        assert worker["backend"].startswith("cpu-")
        assert f"{packages}/gpu_workers/backends/cpu/_" in Path(f"/proc/{worker['pid']}/maps").read_text()
        assert server.client.generate(prompt="Hi", max_tokens=3)["state"] == "completed"
        assert server.http.get("/page/chat.js").is_success
