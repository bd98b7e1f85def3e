"""Copies of a model's small files, by their fingerprint, so that a version outlives its source."""

import logging
import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from tokenline.errors import StartupError
from tokenline.runtime.file_digests import cache_home
from tokenline.runtime.fingerprints import tokenizer_fingerprint
from tokenline.runtime.model_files import METADATA_FILES, ModelFiles
from tokenline.runtime.settings import Settings

logger = logging.getLogger(__name__)

# Those that have not been used for this long go when another is saved.
_MAX_IDLE_SECONDS = 7 * 86400
_GGUF_MARKER = "tokenizer-is-from-gguf"


def store_folder(settings: Settings) -> Path:
    """Raises RuntimeError for a user who has no home."""
    return settings.weight_store_dir or cache_home() / "weights"


class ModelSnapshot(ModelFiles):
    """It has no weights."""

    def __init__(self, folder: Path, name: str) -> None:
        tokenizer = folder / "tokenizer"
        super().__init__(str(folder / "model"), tokenizer=str(tokenizer) if tokenizer.exists() else None)
        self.name = name
        self._is_from_gguf = (folder / _GGUF_MARKER).exists()

    @property
    def has_gguf_tokenizer(self) -> bool:
        return self._is_from_gguf

    def weights(self) -> list[Path]:
        return []


def open_snapshot(settings: Settings, fingerprint: str) -> ModelSnapshot | None:
    with suppress(OSError, RuntimeError):
        folder = _folder_of(settings, fingerprint)
        with suppress(StartupError):
            snapshot = ModelSnapshot(folder, settings.model)
            if tokenizer_fingerprint(snapshot) == fingerprint:
                keep_snapshot(settings, fingerprint)
                return snapshot
        if folder.exists():
            logger.warning("%s is damaged, and is removed.", folder)
            shutil.rmtree(folder)
    return None


def keep_snapshot(settings: Settings, fingerprint: str) -> bool:
    """Marks it as used. False if there is none."""
    with suppress(OSError, RuntimeError):
        os.utime(_folder_of(settings, fingerprint))
        return True
    return False


def save_snapshot(files: ModelFiles, settings: Settings, fingerprint: str) -> bool:
    """Returns whether there now is one. There is none of files that no longer have this fingerprint."""
    if not settings.weight_store:
        return False
    if not keep_snapshot(settings, fingerprint):
        with suppress(OSError, RuntimeError, StartupError):
            _copy(files, _folder_of(settings, fingerprint), fingerprint)
    return keep_snapshot(settings, fingerprint)


def own_files(settings: Settings) -> ModelFiles | None:
    """None if they are gone, which is no fault where other weights may have been put in their place."""
    try:
        return ModelFiles.of(settings)
    except StartupError:
        if settings.admin_key:
            return None
        raise


def small_files(settings: Settings, fingerprint: str) -> ModelFiles:
    """Of `--model` as it was when it had this fingerprint."""
    if snapshot := open_snapshot(settings, fingerprint):
        return snapshot
    files = ModelFiles.of(settings)
    if (actual := tokenizer_fingerprint(files)) != fingerprint:
        raise StartupError(
            f"Its files here have the fingerprint {actual}, and the workers' have {fingerprint}."
        )
    save_snapshot(files, settings, fingerprint)
    return open_snapshot(settings, fingerprint) or files


def _folder_of(settings: Settings, fingerprint: str) -> Path:
    return store_folder(settings) / "models" / fingerprint


def _copy(files: ModelFiles, target: Path, fingerprint: str) -> None:
    target.parents[1].mkdir(mode=0o700, parents=True, exist_ok=True)
    target.parent.mkdir(mode=0o700, exist_ok=True)
    for other in target.parent.iterdir():
        with suppress(OSError):
            if time.time() - other.stat().st_mtime > _MAX_IDLE_SECONDS:
                shutil.rmtree(other)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        partial, sources = (
            Path(scratch) / "snapshot",
            {files.tokenizer_folder: "tokenizer", files.folder: "model"},
        )
        for source, part in sources.items():
            for path in (
                path for pattern in METADATA_FILES for path in source.glob(pattern) if path.is_file()
            ):
                copy = partial / part / path.relative_to(source)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy)
        if files.has_gguf_tokenizer:
            (partial / _GGUF_MARKER).touch()
        if tokenizer_fingerprint(ModelSnapshot(partial, files.name)) == fingerprint:
            partial.rename(target)
