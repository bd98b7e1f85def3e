"""How the ranks of one worker talk. Every wait has a deadline, and nothing is pickled."""

import json
import mmap
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from tokenline.errors import StartupError


class GroupBroken(Exception):
    """A rank died or did not answer. The only remedy is to replace the whole group."""


@contextmanager
def waiting_for_ranks() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise GroupBroken(str(error).partition("\n")[0][:300]) from error


class Group:
    """A group of one, until `join` is called."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank = rank
        self.size = size
        # Set by a back end whose ranks could all map the same memory.
        self.exchange: Any = None
        self.step_timeout = 0.0
        self._stepping: Any = None
        self._gathering: Any = None

    def join(
        self, address: tuple[str, int], listener: socket.socket | None, timeouts: tuple[float, float]
    ) -> None:
        """Rank 0 gives the socket that it listens on. `timeouts` are for start-up and for a step."""
        patience, self.step_timeout = timedelta(seconds=timeouts[0]), timeouts[1]
        with waiting_for_ranks():
            descriptor = listener.detach() if listener else None
            store = distributed.TCPStore(
                *address, self.size, self.rank == 0, patience, master_listen_fd=descriptor
            )
            distributed.init_process_group(
                "gloo", store=store, rank=self.rank, world_size=self.size, timeout=patience
            )
            self._stepping = distributed.new_group(timeout=timedelta(seconds=self.step_timeout))
        self._gathering = self._stepping

    def gather_over_nccl(self) -> None:
        # Long enough for a rank that is still compiling its kernels. Steps have their own deadline.
        with waiting_for_ranks():
            self._gathering = distributed.new_group(backend="nccl", timeout=timedelta(minutes=2))

    def collect(self, value: Any) -> list[Any]:
        """Each rank's value, as JSON. For start-up only, as it waits long."""
        if self.size == 1:
            return [value]
        own = json.dumps(value).encode()
        return [json.loads(self._broadcast(own, source, None)) for source in range(self.size)]

    def require_same(self, **values: Any) -> None:
        for rank, theirs in enumerate(self.collect(values)):
            for name, value in values.items():
                if theirs[name] != value:
                    raise StartupError(
                        f"Rank {rank} has the {name} {theirs[name]}, and rank {self.rank} has {value}."
                    )

    def share_memory(self, size: int) -> mmap.mmap | None:
        """The same memory in every rank, or None if any is on another host. It leaves no file behind."""
        name, descriptor, memory = f"tokenline-{secrets.token_hex(16)}", None, None
        if self.rank == 0 and hasattr(os, "memfd_create"):
            descriptor = os.memfd_create(name)
            os.ftruncate(descriptor, size)
        name, path = self.collect([name, f"/proc/{os.getpid()}/fd/{descriptor}"])[0]
        with suppress(OSError):
            if name in os.readlink(path):
                with open(path, "r+b") as file:
                    memory = mmap.mmap(file.fileno(), size)
        everywhere = all(self.collect(memory is not None))
        if descriptor is not None:
            os.close(descriptor)
        return memory if everywhere else None

    def announce(self, payload: bytes = b"") -> bytes:
        """Rank 0's payload, in every rank."""
        if self.exchange is None:
            return self._broadcast(payload, 0, self._stepping)
        with waiting_for_ranks():
            return bytes(self.exchange.broadcast(payload, self.rank == 0))

    def gather(self, own: torch.Tensor, shares: list[range]) -> torch.Tensor:
        """Every rank's columns, side by side."""
        # Parts must be of one size.
        padded = own.new_zeros(len(own), max(map(len, shares)))
        padded[:, : own.shape[1]] = own
        parts = [torch.empty_like(padded) for _ in shares]
        if len(own):
            with waiting_for_ranks():
                distributed.all_gather(parts, padded, self._gathering)
        return torch.cat([part[:, : len(share)] for part, share in zip(parts, shares, strict=True)], dim=1)

    def _broadcast(self, payload: bytes, source: int, group: Any) -> bytes:
        with waiting_for_ranks():
            length = torch.tensor([len(payload)])
            distributed.broadcast(length, source, group)
            content = bytearray(payload if self.rank == source else int(length))
            if content:
                distributed.broadcast(torch.frombuffer(content, dtype=torch.uint8), source, group)
        return bytes(content)
