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
        prefix, finished = cache / "redis", cache / "redis" / "installed"
        if not finished.exists():
            _install(prefix)
            finished.touch()
    return str(prefix / "bin" / "redis-server")


def _install(prefix: Path) -> None:
    problem = "Tokenline needs Redis, and neither redis-server nor valkey-server is on PATH."
    if installer := next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None):
        logger.info("Installing Redis from conda-forge into %s", prefix)
        shutil.rmtree(prefix, ignore_errors=True)
        command = [
            installer,
            "create",
            "-y",
            "-q",
            "-p",
            str(prefix),
            "--override-channels",
            "-c",
            "conda-forge",
        ]
        result = subprocess.run([*command, "redis-server"], capture_output=True, text=True)
        if result.returncode == 0:
            return
        problem = f"Installing Redis from conda-forge failed: {result.stderr.strip().rpartition(chr(10))[2]}."
    known = (command for manager, command in _INSTALL_COMMANDS.items() if shutil.which(manager))
    raise StartupError(f"{problem} Run `{next(known, _INSTALL_COMMANDS['apt-get'])}`, or pass --redis-url.")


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
    }
    return [binary, *(word for name, value in options.items() for word in (f"--{name}", str(value)))]


def answers(socket_path: Path) -> bool:
    """Any reply will do: one that is still loading its data says so."""
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(0.25)
            connection.connect(str(socket_path))
            connection.sendall(b"PING\r\n")
            return bool(connection.recv(64))
    except OSError:
        return False
