"""Keeps the store from evicting versions that no worker has mapped, but that requests may return to."""

from contextlib import suppress
from io import BufferedReader
from pathlib import Path

from tokenline.runtime.file_locks import try_lock
from tokenline.runtime.model_snapshots import keep_snapshot, store_folder
from tokenline.runtime.settings import Settings

_RENEW_SECONDS = 2


class VersionPins:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._versions: tuple[str, ...] = ()
        self._renewed_at = 0.0
        self._locked: list[BufferedReader] = []

    def follow(self, versions: tuple[str, ...], now: float) -> None:
        """Call regularly, since an entry may be written later, or written anew."""
        if versions == self._versions and now - self._renewed_at < _RENEW_SECONDS:
            return
        self._versions, self._renewed_at = versions, now
        before, self._locked = self._locked, []
        for version in versions:
            tokenizer_fingerprint, weights_fingerprint, *_ = version.split("-")
            keep_snapshot(self._settings, tokenizer_fingerprint)
            with suppress(RuntimeError):
                # An entry's key begins with the fingerprint of its files.
                for path in store_folder(self._settings).glob(f"{weights_fingerprint}*.packed"):
                    self._lock(path)
        for file in before:
            file.close()

    def _lock(self, path: Path) -> None:
        with suppress(OSError):
            self._locked.append(path.open("rb"))
            try_lock(self._locked[-1].fileno(), shared=True)
