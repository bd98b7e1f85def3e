"""Installs into a new environment outside the checkout. It borrows only the dependencies from this one."""

import hashlib
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from pathlib import Path

import pytest

from tests.support.processes import ROOT, Server

pytestmark = pytest.mark.slow

# With the packages, all that a build may read.
BUILD_FILES = ("pyproject.toml", "CMakeLists.txt", "README.md", "LICENSE", ".gitignore")
KERNELS = "gpu_workers/backends/cpu/_"


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, **options).stdout


def commit_sources(repository):
    """Returns git's hash of their content. As in any clone, files that git ignores are left out."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for package in project["tool"]["scikit-build"]["wheel"]["packages"]:
        shutil.copytree(ROOT / package, repository / package)
    for name in BUILD_FILES:
        shutil.copy(ROOT / name, repository)
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    run(*git, "init", "-q")
    run(*git, "add", ".")
    run(*git, "commit", "-qm", "test")
    return run(*git, "rev-parse", "HEAD^{tree}")


@pytest.fixture
def wheel(cache, tmp_path):
    """Built from a git URL, as `pip install git+...` builds it, and kept until its inputs change."""
    repository = tmp_path / "repository"
    sources = commit_sources(repository)
    toolchain = run("c++", "--version") + sysconfig.get_config_var("SOABI").encode()
    wheels = cache.mkdir("wheels")
    cached = wheels / hashlib.sha256(sources + toolchain).hexdigest()
    if not cached.exists():
        url = f"git+{repository.as_uri()}"
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-q", "--wheel-dir", tmp_path / "built", url)
        (built,) = (tmp_path / "built").iterdir()
        # A build that fails gives a wheel without kernels, which must not be kept.
        with zipfile.ZipFile(built) as archive:
            assert any(name.startswith(KERNELS) and name.endswith(".so") for name in archive.namelist())
        for outdated in wheels.iterdir():
            shutil.rmtree(outdated)
        shutil.move(built.parent, cached)
    shutil.rmtree(repository)
    (path,) = cached.iterdir()
    return path


def test_an_install_serves_on_the_native_kernels(wheel, hashed_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    environment = tmp_path / "environment"
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    run(sys.executable, "-m", "pip", "--python", environment, "install", "--no-deps", "-q", wheel)
    (site_packages,) = environment.glob("lib/*/site-packages")
    dependencies = Path(pytest.__file__).parents[1]
    (site_packages / "borrowed.pth").write_text(str(dependencies))

    server = Server(tmp_path, model=hashed_model)
    server.program = [environment / "bin/tokenline"]
    with server:
        (worker,) = server.stages("worker")
        assert worker["backend"].startswith("cpu-")
        assert f"{site_packages}/{KERNELS}" in Path(f"/proc/{worker['pid']}/maps").read_text()
        assert server.client.generate(prompt="Hi", max_tokens=3)["state"] == "completed"
        assert server.http.get("/page/chat.js").is_success
        assert server.http.get("/page/vendor/markdown-it.js").is_success
