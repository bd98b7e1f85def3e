"""Downloads from the Hugging Face hub, with errors that say what to do."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any, BinaryIO

from huggingface_hub import (
    constants,
    errors,
    get_hf_file_metadata,
    get_session,
    hf_hub_url,
    snapshot_download,
)
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from tokenline.errors import StartupError

_NOT_FOUND_STATUSES = (401, 403, 404)


def snapshot(
    name: str, patterns: list[str], revision: str | None = None, local_files_only: bool = False
) -> Path:
    folder = snapshot_download(
        name,
        revision=revision,
        allow_patterns=patterns,
        local_files_only=local_files_only,
        tqdm_class=_NoProgress,
    )
    return Path(folder)


def open_remote(repo: str, name: str, commit: str, buffer_bytes: int) -> BinaryIO:
    """Downloads only what is read."""
    return io.BufferedReader(_RemoteFile(repo, name, commit), buffer_bytes)


@contextmanager
def hub_errors(what: str, revision: str | None = None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = error.__cause__ or error
        response = getattr(error, "response", None) or getattr(cause, "response", None)
        is_not_found = getattr(response, "status_code", 0) in _NOT_FOUND_STATUSES
        if isinstance(error, errors.GatedRepoError):
            problem = "it is gated. Accept its terms on the hub and set HF_TOKEN."
        elif isinstance(error, errors.RemoteEntryNotFoundError):
            problem = "the hub lists a file of it that it does not have."
        elif isinstance(error, errors.RevisionNotFoundError):
            problem = f"it has no revision {revision}."
        elif isinstance(error, errors.HFValidationError) or is_not_found:
            absent = f"hub name, or no revision {revision}" if revision else "folder or hub name"
            problem = f"no such {absent}. Check the spelling, or set HF_TOKEN if it is private."
        else:
            problem = (str(cause).strip() or repr(cause)).splitlines()[0]
        raise StartupError(f"Cannot get {what}: {problem}") from error


class _RemoteFile(io.RawIOBase):
    def __init__(self, repo: str, name: str, commit: str) -> None:
        self._what = f"{name} of {repo}"
        self._url = hf_hub_url(repo, name, revision=commit)
        self._position = 0
        with hub_errors(self._what):
            self._size = get_hf_file_metadata(self._url).size or 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = (
            offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        )
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._size - self._position))
        if count:
            with hub_errors(self._what):
                buffer[:count] = self._fetch(self._position, count)
        self._position += count
        return count

    def _fetch(self, start: int, count: int) -> bytearray:
        headers = build_hf_headers() | {
            "Range": f"bytes={start}-{start + count - 1}",
            "Accept-Encoding": "identity",
        }
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with get_session().stream(
            "GET", self._url, headers=headers, follow_redirects=True, timeout=timeout
        ) as response:
            hf_raise_for_status(response)
            # A mirror may ignore the range, and send the file from its start.
            unwanted = 0 if response.status_code == HTTPStatus.PARTIAL_CONTENT else start
            data = bytearray()
            for chunk in response.iter_bytes():
                data += chunk[unwanted:]
                unwanted = max(0, unwanted - len(chunk))
                if len(data) >= count:
                    return data[:count]
        raise OSError("the download ended early.")


class _NoProgress(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]
