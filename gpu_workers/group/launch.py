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
    gpu: int = 0


def add_rank_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rank", type=int, help="run only this rank; the others are started separately")
    parser.add_argument(
        "--group-address", help="HOST:PORT at which rank 0 waits for the others; goes with --rank"
    )
    parser.add_argument(
        "--gpu", type=int, default=0, help="this rank's CUDA device; ranks that it starts take the next ones"
    )


def take_place(settings: Settings, flags: argparse.Namespace) -> Place:
    if (flags.rank is None) != (flags.group_address is None):
        raise StartupError("--rank and --group-address go together.")
    if flags.gpu < 0:
        raise StartupError("--gpu must be a device's number, from 0 up.")
    if flags.rank is not None:
        host, _, port = flags.group_address.rpartition(":")
        if not host or not port.isdecimal() or not 0 < int(port) < 65536:
            raise StartupError(f"--group-address must be HOST:PORT, not {flags.group_address!r}.")
        if not 0 <= flags.rank < settings.tensor_parallel:
            raise StartupError(
                f"--rank must be below --tensor-parallel, which is {settings.tensor_parallel}."
            )
        if host.startswith("127."):
            _keep_to_loopback()
        listener = listen(host, int(port), "--group-address") if flags.rank == 0 else None
        return Place(flags.rank, (host, int(port)), listener, gpu=flags.gpu)
    if settings.tensor_parallel == 1:
        return Place(gpu=flags.gpu)

    listener = listen("127.0.0.1", 0)
    address = listener.getsockname()
    _keep_to_loopback()
    for rank in range(1, settings.tensor_parallel):
        process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "gpu_workers",
                f"--rank={rank}",
                f"--gpu={flags.gpu + rank}",
                f"--group-address=127.0.0.1:{address[1]}",
            ],
            env=os.environ | settings.to_environment(),
            preexec_fn=die_with_parent(),
        )
        threading.Thread(target=_exit_with, args=(rank, process), daemon=True).start()
    return Place(0, address, listener, settings.tensor_parallel, flags.gpu)


def _keep_to_loopback() -> None:
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ[variable] = "lo" if sys.platform == "linux" else "lo0"


def _exit_with(rank: int, process: "subprocess.Popen[bytes]") -> None:
    if (code := process.wait()) != STARTUP_EXIT_CODE:
        logger.error("Rank %d %s; ending the group.", rank, exit_text(code))
    os._exit(STARTUP_EXIT_CODE if code == STARTUP_EXIT_CODE else 1)
