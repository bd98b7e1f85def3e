"""The SHA-256 of large files, remembered in the user's cache folder so that a restart need not read them."""

import hashlib
import logging
import os
import time
from contextlib import suppress
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

from tokenline.errors import StartupError

logger = logging.getLogger(__name__)

# Some file systems keep times no finer than this, so a file this new could change again unseen.
_SETTLED_NANOSECONDS = 2 * 10**9
_PAGE_BYTES = 4096
_SAMPLED_PAGES = 256
_LOGGED_BYTES = 1 << 30
_DIGEST_DIGITS = 64


class FileVersion(NamedTuple):
    """Any write changes it, since a program can set a file's `modified` time but not its `changed` time."""

    inode: int
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, path_or_descriptor: Path | int) -> "FileVersion":
        stat = os.stat(path_or_descriptor)
        return cls(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def sampled_pages(file: BufferedReader) -> bytes:
    """Stored format 1 depends on which pages these are."""
    size = os.fstat(file.fileno()).st_size
    offsets = range(0, size, max(_PAGE_BYTES, size // _SAMPLED_PAGES))
    return b"".join(os.pread(file.fileno(), _PAGE_BYTES, offset) for offset in offsets)


def file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return _digest_of_open_file(path, file)
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from error


def file_identity(path: Path) -> bytes | None:
    """Quick, and changes with the file. None for one so new that it could change again unseen."""
    try:
        with path.open("rb") as file:
            version = FileVersion.of(file.fileno())
            return hashlib.sha256(_key(version, file)).digest() if _is_settled(version) else None
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from error


def cache_home() -> Path:
    """Raises RuntimeError for a user who has no home."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tokenline"


def _is_settled(version: FileVersion) -> bool:
    return time.time_ns() - version.changed > _SETTLED_NANOSECONDS


def _key(version: FileVersion, file: BufferedReader) -> bytes:
    # The pages are for read-only images, which can give every file the same times.
    return repr(tuple(version)).encode() + sampled_pages(file)


def _digest_of_open_file(path: Path, file: BufferedReader) -> str:
    version = FileVersion.of(file.fileno())
    is_settled = _is_settled(version)
    key = _key(version, file)
    if digest := _read_entry(path, key):
        return digest
    if version.size >= _LOGGED_BYTES:
        logger.info("Reading all of %s for its fingerprint", path.name)
    # Through one small buffer, and without the GIL, so that the watchdog runs.
    digest = hashlib.file_digest(file, "sha256").hexdigest()
    if is_settled and FileVersion.of(file.fileno()) == version:
        _write_entry(path, key, digest)
    return digest


def _entry_path(path: Path) -> Path:
    return cache_home() / "digests" / hashlib.sha256(bytes(path.resolve())).hexdigest()


def _entry(key: bytes, digest: bytes) -> bytes:
    """The checksum fails alike for an entry that is stale, damaged or half written."""
    return digest + b" " + hashlib.sha256(key + digest).hexdigest().encode()


def _read_entry(path: Path, key: bytes) -> str | None:
    with suppress(OSError, RuntimeError), _entry_path(path).open("rb") as file:
        entry = file.read(_PAGE_BYTES)
        digest = entry[:_DIGEST_DIGITS]
        if entry == _entry(key, digest):
            return digest.decode()
    return None


def _write_entry(path: Path, key: bytes, digest: str) -> None:
    try:
        entry_path = _entry_path(path)
        entry_path.parent.mkdir(parents=True, exist_ok=True)
        entry_path.write_bytes(_entry(key, digest.encode()))
    except (OSError, RuntimeError) as error:
        logger.info("Each start will read all of %s, until XDG_CACHE_HOME is writable: %s", path.name, error)
