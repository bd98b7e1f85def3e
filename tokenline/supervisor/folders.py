"""The folders of one server: its data, which it locks, and its sockets."""

import fcntl
import os
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tokenline.errors import StartupError

# A Unix socket's whole path must fit in about 100 bytes.
_MAX_SOCKET_FOLDER_BYTES = 85


def default_data_folder(port: int) -> Path:
    data_home = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share")
    return data_home / "tokenline" / str(port)


def lock_data_folder(folder: Path, cleanup: ExitStack) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock_file = cleanup.enter_context((folder / "lock").open("w"))
        fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        raise StartupError(f"Another Tokenline is using {folder}. Choose another with --data-dir.") from error
    except OSError as error:
        raise StartupError(f"Cannot use {folder} as --data-dir: {error.strerror}.") from error


def make_socket_folder(data_folder: Path, cleanup: ExitStack) -> Path:
    folder = data_folder / "run"
    if len(bytes(folder)) > _MAX_SOCKET_FOLDER_BYTES:
        folder = Path(tempfile.mkdtemp(prefix="tokenline-", dir="/tmp"))
    folder.mkdir(mode=0o700, exist_ok=True)
    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
    return folder
