"""Keeps the small files that are made from a GGUF header, so that a restart need not make them again.

A folder is named by a digest of its files, so several types of one model share it, processes that write
it at once write the same bytes, and damage shows.
"""

import hashlib
import os
import secrets
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

from tokenline.errors import StartupError
from tokenline.runtime.file_digests import cache_home

_NAME_DIGITS = 32


def cached_folder(address: str, source_version: bytes | None, make: Callable[[], dict[str, bytes]]) -> Path:
    """A folder with the files that `make` gives. It is called unless this version has been seen before."""
    key = None if source_version is None else source_version + _code_digest()
    if key and (name := recall(address, key)):
        for root in _roots():
            if _folder_digest(root / name) == name:
                return root / name
    files = make()
    name = _digest({file: hashlib.sha256(content).digest() for file, content in files.items()})
    problems = []
    for root in _roots(to_write=True):
        try:
            if _folder_digest(root / name) != name:
                for file, content in files.items():
                    write_atomically(root / name / file, content)
        except OSError as error:
            problems.append(f"{root}: {error.strerror}")
            continue
        if key:
            remember(address, key, name)
        return root / name
    raise StartupError(
        "A GGUF model needs a folder for its config and tokenizer. "
        f"Set XDG_CACHE_HOME to one that can be written. {'; '.join(problems)}"
    )


def recall(address: str, key: bytes) -> str | None:
    """What was last remembered for the address, if that was with the same key."""
    for root in _roots():
        with suppress(OSError):
            checksum, _, value = _entry_path(root, address).read_bytes().partition(b" ")
            if checksum == _checksum(key, value):
                return value.decode()
    return None


def remember(address: str, key: bytes, value: str) -> None:
    for root in _roots(to_write=True):
        with suppress(OSError):
            write_atomically(
                _entry_path(root, address), _checksum(key, value.encode()) + b" " + value.encode()
            )
            return


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{secrets.token_hex(8)}")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _roots(to_write: bool = False) -> Iterator[Path]:
    """The second is for a home that is read-only or missing."""
    with suppress(RuntimeError):
        yield cache_home() / "gguf"
    with suppress(OSError):
        folder = Path(tempfile.gettempdir(), f"tokenline-gguf-{os.getuid()}")
        if to_write:
            folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
        # Anyone could have made it, and a chat template is code.
        if stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o022:
            yield folder


def _entry_path(root: Path, address: str) -> Path:
    return root / "index" / hashlib.sha256(os.fsencode(address)).hexdigest()[:_NAME_DIGITS]


def _checksum(key: bytes, value: bytes) -> bytes:
    return hashlib.sha256(key + value).hexdigest().encode()


def _folder_digest(folder: Path) -> str | None:
    digests = {}
    try:
        for path in folder.glob("[!.]*.json"):
            with path.open("rb") as file:
                digests[path.name] = hashlib.file_digest(file, "sha256").digest()
    except OSError:
        return None
    return _digest(digests)


def _digest(digests: dict[str, bytes]) -> str:
    return hashlib.sha256(repr(sorted(digests.items())).encode()).hexdigest()[:_NAME_DIGITS]


@cache
def _code_digest() -> bytes:
    digest = hashlib.sha256(version("tokenline").encode())
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.digest()
