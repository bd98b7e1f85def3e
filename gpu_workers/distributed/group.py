"""Collectives between the ranks of one worker. Nothing is pickled.

Waits during start-up have a deadline. Those in a step have none, since a rank may just be slow: each
rank's watchdog ends it when no rank makes progress (see monitor.py).
"""

import json
import mmap
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
from torch import distributed
from torch.nn import functional

from tokenline.errors import StartupError

# Gloo insists on a deadline, and parts of it hold milliseconds in 32 bits.
_NO_DEADLINE = timedelta(days=24)
_REPORT_SECONDS = 0.02


class GroupBroken(Exception):
    """A rank died or did not answer. The only remedy is to replace the whole group."""


@contextmanager
def detecting_lost_ranks() -> Iterator[None]:
    """Gloo, NCCL and the shared-memory communicator all report a lost rank as a RuntimeError."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise GroupBroken(str(error).partition("\n")[0][:300]) from error


class TensorParallelGroup:
    """With more than one rank, `join` must come before any collective."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank = rank
        self.size = size
        # Set by the CPU back end when all ranks can map the same memory.
        self.shm_communicator: Any = None
        # The default process group is for start-up, and has its deadline.
        self._cpu_group: Any = None
        self._device_group: Any = None
        self._background_group: Any = None
        self._transfer_group: Any = None

    def join(self, address: tuple[str, int], listener: socket.socket | None, startup_timeout: float) -> None:
        """Rank 0 gives the socket that it listens on."""
        host, port = address
        timeout = timedelta(seconds=startup_timeout)
        with detecting_lost_ranks():
            descriptor = listener.detach() if listener else None
            store = distributed.TCPStore(
                host, port, self.size, is_master=self.rank == 0, timeout=timeout, master_listen_fd=descriptor
            )
            distributed.init_process_group(
                "gloo", store=store, rank=self.rank, world_size=self.size, timeout=timeout
            )
            self._cpu_group = distributed.new_group(timeout=timeout)
            self._background_group = distributed.new_group(timeout=timeout)
            self._transfer_group = distributed.new_group(timeout=timeout)
        self._transfer_group.set_timeout(_NO_DEADLINE)
        self._cpu_group.set_timeout(_NO_DEADLINE)
        self._background_group.set_timeout(_NO_DEADLINE)
        self._device_group = self._cpu_group

    def use_nccl(self) -> None:
        # Long enough for a rank that is still compiling its kernels.
        with detecting_lost_ranks():
            self._device_group = distributed.new_group(backend="nccl", timeout=timedelta(minutes=2))

    def all_gather_json(self, value: Any) -> list[Any]:
        """Each rank's value. For start-up only, as it waits long."""
        if self.size == 1:
            return [value]
        payload = json.dumps(value).encode()
        return [json.loads(self._gloo_broadcast(payload, source, None)) for source in range(self.size)]

    @contextmanager
    def waiting_for_slowest_rank(self) -> Iterator[None]:
        """Around start-up work with no collective, which may take one rank longer than a collective waits."""
        is_done = threading.Event()

        def report_until_all_are_done() -> None:
            while not all(self.all_gather_json(is_done.is_set())):
                time.sleep(_REPORT_SECONDS)

        pool = ThreadPoolExecutor(1)
        reporting = pool.submit(report_until_all_are_done) if self.size > 1 else None
        pool.shutdown(wait=False)
        try:
            yield
        finally:
            is_done.set()
        if reporting:
            reporting.result()

    def require_same(self, **values: Any) -> None:
        for rank, theirs in enumerate(self.all_gather_json(values)):
            for name, value in values.items():
                if theirs[name] != value:
                    raise StartupError(
                        f"Rank {rank} has the {name} {theirs[name]}, and rank {self.rank} has {value}."
                    )

    def share_memory(self, size: int) -> mmap.mmap | None:
        """The same memory in every rank, or None if any is on another host. It leaves no file behind."""
        name = f"tokenline-{secrets.token_hex(16)}"
        descriptor = memory = None
        if self.rank == 0 and hasattr(os, "memfd_create"):
            descriptor = os.memfd_create(name)
            os.ftruncate(descriptor, size)
        name, path = self.all_gather_json([name, f"/proc/{os.getpid()}/fd/{descriptor}"])[0]
        with suppress(OSError):
            # On another host, that path may exist and be some other process's file.
            if name in os.readlink(path):
                with open(path, "r+b") as file:
                    memory = mmap.mmap(file.fileno(), size)
        mapped_everywhere = all(self.all_gather_json(memory is not None))
        if descriptor is not None:
            os.close(descriptor)
        return memory if mapped_everywhere else None

    def broadcast(self, payload: bytes = b"") -> bytes:
        """Rank 0's payload, in every rank."""
        if self.shm_communicator is None:
            return self._gloo_broadcast(payload, 0, self._cpu_group)
        with detecting_lost_ranks():
            return bytes(self.shm_communicator.broadcast(payload, self.rank == 0))

    def all_gather(self, shard: torch.Tensor, shards: list[range]) -> torch.Tensor:
        """Every rank's columns, side by side."""
        # The collective needs parts of one size.
        num_rows, widths = len(shard), [len(columns) for columns in shards]
        own = shard.contiguous()
        if shard.shape[1] < max(widths):
            own = functional.pad(shard, [0, max(widths) - shard.shape[1]])
        parts = shard.new_empty(self.size, num_rows, max(widths))
        if own.numel():
            with detecting_lost_ranks():
                distributed.all_gather_into_tensor(parts.flatten(0, 1), own, self._device_group)
        if min(widths) == max(widths):
            return parts.transpose(0, 1).flatten(1)
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)

    def broadcast_on_device(self, values: torch.Tensor) -> None:
        """Rank 0's values, in place and in line with the step's other collectives."""
        if self.size > 1:
            with detecting_lost_ranks():
                distributed.broadcast(values, 0, self._device_group)

    def start_background_sum(self, values: torch.Tensor) -> Any:
        """Sums over ranks in place, and gives the `Work` to wait on. One thread may do this beside a step."""
        return distributed.all_reduce(values, group=self._background_group, async_op=True)

    def broadcast_beside_steps(self, values: torch.Tensor) -> None:
        """Rank 0's values, in place. One thread may do this and `failing_together` while steps run."""
        if self.size > 1:
            with detecting_lost_ranks():
                distributed.broadcast(values, 0, self._transfer_group)

    @contextmanager
    def failing_together(self, make_error: Callable[[str], Exception]) -> Iterator[None]:
        """Around work with no collective. If any rank's raises an error, so does every rank."""
        if self.size == 1:
            yield
            return
        own = b""
        try:
            yield
        except Exception as error:
            own = f"on rank {self.rank}, {str(error) or repr(error)}".encode()
        problems = [self._gloo_broadcast(own, source, self._transfer_group) for source in range(self.size)]
        if any(problems):
            raise make_error(next(filter(None, problems)).decode())

    def _gloo_broadcast(self, payload: bytes, source: int, process_group: Any) -> bytes:
        with detecting_lost_ranks():
            length = torch.tensor([len(payload)])
            distributed.broadcast(length, source, process_group)
            content = bytearray(payload) if self.rank == source else bytearray(int(length))
            if content:
                distributed.broadcast(torch.frombuffer(content, dtype=torch.uint8), source, process_group)
        return bytes(content)
