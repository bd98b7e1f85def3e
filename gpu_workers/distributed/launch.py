"""Decides which rank this process is, and starts the others when they are to run beside it."""

import argparse
import logging
import os
import socket
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, replace

from tokenline.errors import StartupError
from tokenline.runtime.listening import listen
from tokenline.runtime.liveness import CHECK_SECONDS, FreezeDetector
from tokenline.runtime.settings import Settings
from tokenline.runtime.stage import STARTUP_EXIT_CODE
from tokenline.runtime.subprocesses import die_with_parent, exit_text
from tokenline.runtime.takeover import SPARE_FLAG, Takeover

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RankInfo:
    rank: int = 0
    # Where rank 0 waits for the others, and on rank 0 the socket that listens there.
    address: tuple[str, int] = ("127.0.0.1", 0)
    listener: socket.socket | None = None
    # How many of the group's ranks are known to share this machine's memory.
    local_ranks: int = 1
    gpu: int = 0
    # The other ranks, if this one started them.
    children: tuple["subprocess.Popen[bytes]", ...] = ()


def add_rank_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rank", type=int, help="run only this rank; the others are started separately")
    parser.add_argument(
        "--group-address", help="HOST:PORT at which rank 0 waits for the others; goes with --rank"
    )
    parser.add_argument(
        "--gpu", type=int, default=0, help="this rank's CUDA device; ranks that it starts take the next ones"
    )


def launch_ranks(settings: Settings, flags: argparse.Namespace) -> RankInfo:
    """With no --rank, this process is rank 0 and starts the others."""
    if (flags.rank is None) != (flags.group_address is None):
        raise StartupError("--rank and --group-address go together.")
    if flags.gpu < 0:
        raise StartupError("--gpu must be a device's number, from 0 up.")
    if flags.rank is not None:
        return _rank_from_flags(settings, flags)
    if settings.tensor_parallel == 1:
        return RankInfo(gpu=flags.gpu)
    listener = listen("127.0.0.1", 0)
    host, port = listener.getsockname()
    _keep_to_loopback()
    children = []
    for rank in range(1, settings.tensor_parallel):
        rank_flags = [f"--rank={rank}", f"--gpu={flags.gpu + rank}", f"--group-address={host}:{port}"]
        if flags.spare:
            rank_flags.append(SPARE_FLAG)
        elif flags.takeover:
            rank_flags.append(_for_rank(flags.takeover, rank).as_flag())
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "gpu_workers", *rank_flags],
            stdin=subprocess.PIPE if flags.spare else None,
            env=os.environ | settings.to_environment(),
            preexec_fn=die_with_parent(),
        )
        children.append(process)
        threading.Thread(target=_exit_when_rank_exits, args=(rank, process), daemon=True).start()
        freeze_detector = FreezeDetector(process.pid, settings.stall_timeout)
        threading.Thread(target=_exit_when_rank_freezes, args=(rank, freeze_detector), daemon=True).start()
    return RankInfo(0, (host, port), listener, settings.tensor_parallel, flags.gpu, tuple(children))


def hand_over_ranks(spare: RankInfo, takeover: Takeover) -> RankInfo:
    """Passes a takeover on to the ranks that this one started."""
    for rank, process in enumerate(spare.children, start=1):
        _for_rank(takeover, rank).send_to(process)
    return replace(spare, gpu=takeover.gpu)


def _for_rank(takeover: Takeover, rank: int) -> Takeover:
    return replace(takeover, gpu=takeover.gpu + rank, alive_file=None, ready_file=None)


def _rank_from_flags(settings: Settings, flags: argparse.Namespace) -> RankInfo:
    host, _, port = flags.group_address.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise StartupError(f"--group-address must be HOST:PORT, not {flags.group_address!r}.")
    if not 0 <= flags.rank < settings.tensor_parallel:
        raise StartupError(f"--rank must be below --tensor-parallel, which is {settings.tensor_parallel}.")
    if host.startswith("127."):
        _keep_to_loopback()
    listener = listen(host, int(port), "--group-address") if flags.rank == 0 else None
    return RankInfo(flags.rank, (host, int(port)), listener, gpu=flags.gpu)


def _keep_to_loopback() -> None:
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ[variable] = "lo" if sys.platform == "linux" else "lo0"


def _exit_when_rank_exits(rank: int, process: "subprocess.Popen[bytes]") -> None:
    code = process.wait()
    if code == STARTUP_EXIT_CODE:
        # That rank has already said what is wrong.
        os._exit(STARTUP_EXIT_CODE)
    logger.error("Rank %d %s; ending the group.", rank, exit_text(code))
    os._exit(1)


def _exit_when_rank_freezes(rank: int, freeze_detector: FreezeDetector) -> None:
    """That rank dies with this one, its parent."""
    while not freeze_detector.is_frozen():
        time.sleep(CHECK_SECONDS)
    logger.error("Rank %d is frozen; ending the group.", rank)
    os._exit(1)
