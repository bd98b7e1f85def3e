"""Keeps packed weights on disk by the key of their content, so that a start only has to map them.

Each file that is in use has a lock on it, and any other may be removed. A fault here costs only time, since
the weights are then packed again.
"""

import logging
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from gpu_workers.memory import format_size
from gpu_workers.weights.packed_file import DamagedFile, PackedFileWriter, map_packed_file
from tokenline.runtime.file_locks import try_lock
from tokenline.runtime.model_snapshots import store_folder
from tokenline.runtime.settings import Settings

logger = logging.getLogger(__name__)

# With no --weight-store-size: of the disk's space that is free, or already the store's.
_DEFAULT_DISK_SHARE = 1 / 4
# For a lock that is held only while files are made or removed.
_BRIEF_LOCK_SECONDS = 10
# The folder may hold other things too, which are left alone.
_OWN_FILE = re.compile(r"[0-9a-f]{32}\.(packed|packing-lock|\w+\.partial)")


class Stored(NamedTuple):
    model: Any
    # 0 if it could not be stored, and is in private memory.
    mapped_bytes: int = 0


class WeightStore:
    """A key is 32 hexadecimal digits."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def has(self, key: str) -> bool:
        """It may still prove damaged."""
        with suppress(OSError, RuntimeError):
            return self._path_of(key).exists()
        return False

    def get(self, key: str, pack: Callable[[], Any]) -> Stored:
        """Of workers that start together, one packs and the others wait for it."""
        with ExitStack() as cleanup:
            try:
                path = self._path_of(key)
                if stored := self._map(path):
                    # The bound may have been lowered.
                    with suppress(OSError), _locked_folder(path.parent):
                        self._make_room(path.parent, 0)
                    return stored
                cleanup.enter_context(self._turn_to_pack(path))
                if stored := self._map(path):
                    return stored
            except (OSError, RuntimeError) as error:
                _warn_not_stored(error)
            else:
                model = pack()
                return self._put(path, model) or Stored(model)
        return Stored(pack())

    def _path_of(self, key: str) -> Path:
        return store_folder(self._settings) / f"{key}.packed"

    def _map(self, path: Path) -> Stored | None:
        try:
            with path.open("rb") as file:
                # The mapping has a duplicate of the descriptor, and so keeps the lock.
                try_lock(file.fileno(), shared=True, timeout=_BRIEF_LOCK_SECONDS)
                model = map_packed_file(file, path.stem, self._settings.threads_per_rank)
                num_bytes = os.fstat(file.fileno()).st_size
        except FileNotFoundError:
            return None
        except DamagedFile:
            logger.warning("%s is damaged, so the weights are packed again.", path)
            path.unlink(missing_ok=True)
            return None
        with suppress(OSError):
            os.utime(path)
        return Stored(model, num_bytes)

    @contextmanager
    def _turn_to_pack(self, path: Path) -> Iterator[None]:
        """It only saves work: two that pack at once do no harm."""
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock_path = path.with_suffix(".packing-lock")
        with lock_path.open("ab") as lock_file:
            try_lock(lock_file.fileno(), timeout=self._settings.unavailable_timeout / 2)
            try:
                yield
            finally:
                with suppress(OSError):
                    lock_path.unlink()

    def _put(self, path: Path, model: Any) -> Stored | None:
        writer = PackedFileWriter(model)
        try:
            with ExitStack() as cleanup:
                with _locked_folder(path.parent):
                    self._make_room(path.parent, writer.num_bytes)
                    descriptor, name = tempfile.mkstemp(".partial", f"{path.stem}.", path.parent)
                    cleanup.callback(Path(name).unlink, missing_ok=True)
                    file = cleanup.enter_context(open(descriptor, "wb"))
                    try_lock(descriptor, shared=True)
                    # From now on, others who make room count all of it.
                    file.truncate(writer.num_bytes)
                writer.write(file, path.stem)
                file.flush()
                os.fchmod(descriptor, 0o400)
                # With no fsync: a file that a power cut has torn fails its checksum.
                os.replace(name, path)
                logger.info("Stored %s of packed weights in %s", format_size(writer.num_bytes), path.parent)
                return self._map(path)
        except OSError as error:
            _warn_not_stored(error)
            return None

    def _make_room(self, folder: Path, num_bytes: int) -> None:
        """Removes what dead writers left, and then the entries that were used least recently."""
        bytes_in_use, unused = 0, {}
        for path in filter(lambda path: _OWN_FILE.fullmatch(path.name), folder.iterdir()):
            with suppress(FileNotFoundError), path.open("rb") as file:
                if not try_lock(file.fileno()):
                    bytes_in_use += os.fstat(file.fileno()).st_size
                elif path.suffix == ".packed":
                    unused[path] = os.fstat(file.fileno())
                elif path.suffix in (".partial", ".packing-lock"):
                    path.unlink()
        unused_bytes = sum(status.st_size for status in unused.values())
        disk_bytes = shutil.disk_usage(folder).free + bytes_in_use + unused_bytes
        max_bytes = min(disk_bytes, self._settings.weight_store_size or int(disk_bytes * _DEFAULT_DISK_SHARE))
        room = max_bytes - bytes_in_use - num_bytes
        if room < 0 and num_bytes:
            raise OSError(
                f"they take {format_size(num_bytes)}, and {folder} has room for "
                f"{format_size(max(0, max_bytes - bytes_in_use))}. See --weight-store-size"
            )
        for path in sorted(unused, key=lambda path: unused[path].st_mtime_ns):
            if unused_bytes > room:
                path.unlink(missing_ok=True)
                unused_bytes -= unused[path].st_size


@contextmanager
def _locked_folder(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        if not try_lock(descriptor, timeout=_BRIEF_LOCK_SECONDS):
            raise OSError(f"another process keeps {folder} locked")
        yield
    finally:
        os.close(descriptor)


def _warn_not_stored(error: Exception) -> None:
    logger.warning("The packed weights are not stored, so each start will pack them again: %s.", error)
