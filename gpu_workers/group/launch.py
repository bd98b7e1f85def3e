"""Decides which rank this process is, and starts the others when they are to run beside it."""

import argparse
import logging
import os
import socket
import subprocess
import sys
import threading
from dataclasses import dataclass

from tokenline.errors import StartupError
from tokenline.listening import listen
from tokenline.settings import Settings
from tokenline.stage import STARTUP_EXIT_CODE
from tokenline.supervisor.child import die_with_parent, exit_text

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Place:
    rank: int = 0
    address: tuple[str, int] = ("127.0.0.1", 0)
    listener: socket.socket | None = None
    # How many of the group's ranks are known to share this machine's memory.
    local_ranks: int = 1


def add_rank_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rank", type=int, help="run only this rank; the others are started separately")
    parser.add_argument(
        "--group-address", help="HOST:PORT at which rank 0 waits for the others; goes with --rank"
    )


def take_place(settings: Settings, flags: argparse.Namespace) -> Place:
    if (flags.rank is None) != (flags.group_address is None):
        raise StartupError("--rank and --group-address go together.")
    if flags.rank is not None:
        host, _, port = flags.group_address.rpartition(":")
        if not host or not port.isdecimal() or not 0 < int(port) < 65536:
            raise StartupError(f"--group-address must be HOST:PORT, not {flags.group_address!r}.")
        if not 0 <= flags.rank < settings.tensor_parallel:
            raise StartupError(
                f"--rank must be below --tensor-parallel, which is {settings.tensor_parallel}."
            )
        if host.startswith("127."):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
        listener = listen(host, int(port), "--group-address") if flags.rank == 0 else None
        return Place(flags.rank, (host, int(port)), listener)
    if settings.tensor_parallel == 1:
        return Place()

    listener = listen("127.0.0.1", 0)
    address = listener.getsockname()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    for rank in range(1, settings.tensor_parallel):
        process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "gpu_workers",
                f"--rank={rank}",
                f"--group-address=127.0.0.1:{address[1]}",
            ],
            env=os.environ | settings.to_environment(),
            preexec_fn=die_with_parent(),
        )
        threading.Thread(target=_exit_with, args=(rank, process), daemon=True).start()
    return Place(0, address, listener, settings.tensor_parallel)


def _exit_with(rank: int, process: "subprocess.Popen[bytes]") -> None:
    if (code := process.wait()) != STARTUP_EXIT_CODE:
        logger.error("Rank %d %s; ending the group.", rank, exit_text(code))
    os._exit(STARTUP_EXIT_CODE if code == STARTUP_EXIT_CODE else 1)
