"""Copies of adapters, by id, so that overwriting a source changes nothing. All workers of a host share them.

A file's modification time is in the future, and says until when it is to be kept.
"""

import logging
import os
import re
import secrets
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Self

from gpu_workers.lora.content import ID_DIGITS, AdapterContent
from gpu_workers.lora.peft_files import read_bytes, require_memory_for
from tokenline.runtime.model_snapshots import store_folder
from tokenline.runtime.settings import Settings

logger = logging.getLogger(__name__)

_ID = re.compile(rf"[0-9a-f]{{{ID_DIGITS}}}")
_PARTIAL = re.compile(rf"{_ID.pattern}\.[0-9a-f]+\.partial")
# Beyond the time for which a paused request may come back; and for a writer to finish.
_MARGIN_SECONDS = 3600


class AdapterStore:
    """It never fails for its folder's sake: it then has no copies. Any thread may use it."""

    def __init__(self, folder: Path | None, keep_seconds: float) -> None:
        self._folder = folder
        self._keep_seconds = keep_seconds

    @classmethod
    def of(cls, settings: Settings) -> Self:
        folder = None
        # A user may have no home.
        with suppress(RuntimeError):
            folder = store_folder(settings) / "adapters" if settings.weight_store else None
        return cls(folder, settings.retention + _MARGIN_SECONDS)

    def get(self, adapter_id: str) -> AdapterContent | None:
        if not (path := self._path_of(adapter_id)):
            return None
        try:
            with path.open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                require_memory_for(size)
                content = AdapterContent(read_bytes(file, size))
            if content.id != adapter_id:
                logger.warning("The copy of an adapter at %s is damaged, so it is removed.", path)
                path.unlink()
                return None
        except OSError:
            return None
        self.keep([adapter_id])
        return content

    def put(self, content: AdapterContent) -> None:
        if not (path := self._path_of(content.id)) or self.get(content.id):
            return
        partial = path.with_suffix(f".{secrets.token_hex(8)}.partial")
        try:
            path.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
            path.parent.mkdir(0o700, exist_ok=True)
            with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(content.data.numpy().data)
                file.flush()
                os.fsync(file.fileno())
            self._extend(partial)
            partial.replace(path)
        except OSError as error:
            logger.warning("Cannot keep a copy of an adapter, so its files must not change: %s", error)
            with suppress(OSError):
                partial.unlink()

    def keep(self, adapter_ids: Iterable[str]) -> None:
        for path in filter(None, map(self._path_of, adapter_ids)):
            with suppress(OSError):
                self._extend(path)

    def remove_expired(self) -> None:
        paths = []
        with suppress(OSError):
            paths = list(self._folder.iterdir()) if self._folder else []
        for path in paths:
            is_partial = bool(_PARTIAL.fullmatch(path.name))
            with suppress(OSError):
                has_expired = path.stat().st_mtime + is_partial * _MARGIN_SECONDS < time.time()
                if has_expired and (is_partial or _ID.fullmatch(path.name)):
                    path.unlink()

    def _path_of(self, adapter_id: str) -> Path | None:
        return self._folder / adapter_id if self._folder and _ID.fullmatch(adapter_id) else None

    def _extend(self, path: Path) -> None:
        now = time.time()
        # Another server may keep it for longer.
        if path.stat().st_mtime < now + self._keep_seconds:
            os.utime(path, (now, now + self._keep_seconds))
