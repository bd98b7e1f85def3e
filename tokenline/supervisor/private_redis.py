"""Finds or installs a real Redis server, and says how to run it."""

import fcntl
import logging
import os
import shutil
import socket
import subprocess
from pathlib import Path

from tokenline.errors import StartupError

logger = logging.getLogger(__name__)

_INSTALL_COMMANDS = {
    "apt-get": "sudo apt-get install redis-server",
    "dnf": "sudo dnf install valkey",
    "apk": "sudo apk add redis",
    "pacman": "sudo pacman -S valkey",
    "brew": "brew install redis",
}


def find_server() -> str:
    if on_path := shutil.which("redis-server") or shutil.which("valkey-server"):
        return on_path
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tokenline"
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "redis.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        prefix = cache / "redis"
        installed_marker = prefix / "installed"
        if not installed_marker.exists():
            _install(prefix)
            installed_marker.touch()
    return str(prefix / "bin" / "redis-server")


def _install(prefix: Path) -> None:
    problem = "Tokenline needs Redis, and neither redis-server nor valkey-server is on PATH."
    if installer := shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda"):
        logger.info("Installing Redis from conda-forge into %s", prefix)
        shutil.rmtree(prefix, ignore_errors=True)
        options = ["-y", "-q", "-p", str(prefix), "--override-channels", "-c", "conda-forge"]
        result = subprocess.run(
            [installer, "create", *options, "redis-server"], capture_output=True, text=True
        )
        if result.returncode == 0:
            return
        last_line = result.stderr.strip().rpartition("\n")[2]
        problem = f"Installing Redis from conda-forge failed: {last_line}."
    package_manager = next(filter(shutil.which, _INSTALL_COMMANDS), "apt-get")
    raise StartupError(f"{problem} Run `{_INSTALL_COMMANDS[package_manager]}`, or pass --redis-url.")


def server_command(binary: str, folder: Path, socket_path: Path, port: int | None) -> list[str]:
    options = {
        "dir": folder,
        "logfile": folder / "redis.log",
        "bind": "127.0.0.1",
        "port": port or 0,
        "unixsocket": socket_path,
        "unixsocketperm": 700,
        "appendonly": "yes",
        "appendfsync": "everysec",
        "save": "",
        "maxmemory-policy": "noeviction",
        "lazyfree-lazy-expire": "yes",
    }
    command = [binary]
    for name, value in options.items():
        command += [f"--{name}", str(value)]
    return command


def answers_ping(socket_path: Path) -> bool:
    """Any reply will do: one that is still loading its data says so."""
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(0.25)
            connection.connect(str(socket_path))
            connection.sendall(b"PING\r\n")
            return bool(connection.recv(64))
    except OSError:
        return False
