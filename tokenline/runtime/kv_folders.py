"""The folders in which ranks keep their KV cache. One that no process has locked is an orphan."""

import os
import re
import secrets
import shutil
import stat
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tokenline.runtime.file_locks import try_lock
from tokenline.runtime.fingerprints import fingerprint_of
from tokenline.runtime.settings import Settings

# An owner touches its folder this often, so the folder's time tells how long it has been an orphan.
_TOUCH_SECONDS = 30
ORPHAN_SECONDS = 600
# The other ranks of a dead group take a moment to follow their rank 0.
_RANK_EXIT_SECONDS = 2
_NAME = re.compile(r"tokenline-([0-9a-f]{16})-([0-9a-f]{16})-([0-9a-f]{16})-([0-9]+)")


class FolderName(NamedTuple):
    # Servers that share a host leave each other's orphans alone.
    server: str
    # Of all that decides the bytes of a block.
    fingerprint: str
    # The same for all ranks of a worker, and for its successors.
    cache_id: str
    rank: int

    def __str__(self) -> str:
        return "-".join(["tokenline", *map(str, self)])


def new_cache_id() -> str:
    return secrets.token_hex(8)


class KVFolders:
    """A process claims at most one. Claiming raises OSError if --kv-cache-dir cannot be used."""

    def __init__(self, settings: Settings) -> None:
        self.root = settings.kv_cache_dir
        self._server = fingerprint_of(settings.broker_address)
        # Then an orphan with another fingerprint may be that of another model, whose successor is on its way.
        self._has_several_models = bool(settings.admin_key)
        self._claimed: FolderName | None = None

    def claim_for_rank_zero(self, fingerprint: str) -> FolderName:
        """The newest orphan that has this fingerprint, or else a new folder."""
        for name in self._list():
            is_suitable = (name.server, name.fingerprint, name.rank) == (self._server, fingerprint, 0)
            with suppress(FileNotFoundError):
                if is_suitable and self._lock(name):
                    return name
        return self.claim(fingerprint, new_cache_id(), rank=0)

    def claim(self, fingerprint: str, cache_id: str, rank: int) -> FolderName:
        name = FolderName(self._server, fingerprint, cache_id, rank)
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path(name).mkdir(mode=0o700, exist_ok=True)
        if not self._lock(name, _RANK_EXIT_SECONDS):
            raise OSError(f"{self.path(name)} is another process's, or is open to other users")
        return name

    def path(self, name: FolderName) -> Path:
        return self.root / str(name)

    def remove_abandoned(self, fingerprint: str | None = None) -> None:
        """Old orphans; and this server's new ones too, if they have another fingerprint than the given."""
        if self._has_several_models:
            fingerprint = None
        for name in self._list():
            with suppress(OSError):
                is_old = time.time() - self.path(name).stat().st_mtime > ORPHAN_SECONDS
                if is_old or (name.server == self._server and fingerprint not in (None, name.fingerprint)):
                    self._remove_if_orphan(name)

    def remove_claimed(self) -> None:
        """Those of the worker's other ranks too, since they are killed when this one exits."""
        for name in self._list():
            if self._claimed and name.cache_id == self._claimed.cache_id:
                shutil.rmtree(self.path(name), ignore_errors=True)

    def remove_servers_orphans(self) -> None:
        for name in self._list():
            if name.server == self._server:
                with suppress(OSError):
                    self._remove_if_orphan(name, _RANK_EXIT_SECONDS)

    def _list(self) -> list[FolderName]:
        """This user's, newest first."""
        times = dict(self._scan())
        return sorted(times, key=times.__getitem__, reverse=True)

    def _scan(self) -> Iterator[tuple[FolderName, float]]:
        for path in self.root.glob("tokenline-*"):
            with suppress(OSError):
                if (match := _NAME.fullmatch(path.name)) and _is_private_folder(status := path.lstat()):
                    server, fingerprint, cache_id, rank = match.groups()
                    yield FolderName(server, fingerprint, cache_id, int(rank)), status.st_mtime

    def _open(self, name: FolderName) -> int:
        return os.open(self.path(name), os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)

    def _lock(self, name: FolderName, timeout: float = 0.0) -> bool:
        descriptor = self._open(name)
        # Whoever held the lock may have removed the folder, which then has no links.
        is_claimed = try_lock(descriptor, timeout=timeout) and os.fstat(descriptor).st_nlink > 0
        if not (is_claimed and _is_private_folder(os.fstat(descriptor))):
            os.close(descriptor)
            return False
        self._claimed = name
        threading.Thread(target=self._keep_house, args=[descriptor], name="KV folders", daemon=True).start()
        return True

    def _keep_house(self, descriptor: int) -> None:
        while True:
            with suppress(OSError):
                os.utime(descriptor)
            self.remove_abandoned()
            time.sleep(_TOUCH_SECONDS)

    def _remove_if_orphan(self, name: FolderName, timeout: float = 0.0) -> None:
        descriptor = self._open(name)
        try:
            if try_lock(descriptor, timeout=timeout):
                shutil.rmtree(self.path(name))
        finally:
            os.close(descriptor)


def _is_private_folder(status: os.stat_result) -> bool:
    """Anyone can make a folder in /dev/shm, and would then read what is kept there."""
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077
