"""Fingerprints the weights' files, and makes sure that they are the ones that were loaded."""

from pathlib import Path

from gpu_workers.distributed.group import TensorParallelGroup
from tokenline.errors import StartupError
from tokenline.runtime.file_digests import FileVersion
from tokenline.runtime.fingerprints import weights_fingerprint
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.model_snapshots import ModelSnapshot


def version_is_gone(files: ModelFiles, version: str) -> StartupError:
    return StartupError(
        f"The weight store does not have the version {version}, and {files.name} has changed."
    )


class CheckpointVersion:
    def __init__(self, files: ModelFiles, tp_group: TensorParallelGroup, pinned: str = "") -> None:
        """With a `pinned` version, the files must have that, unless they are a snapshot with no weights."""
        self._pinned = pinned
        self._files = files
        self._tp_group = tp_group
        self._versions: dict[Path, FileVersion] = {}
        self._fingerprint = pinned.split("-")[1] if isinstance(files, ModelSnapshot) else ""

    def note(self) -> None:
        """Before anything reads them. It fetches them."""
        self._versions = {path: FileVersion.of(path) for path in self._files.weights()}

    def fingerprint(self) -> str:
        """The first call waits for every rank."""
        if not self._fingerprint:
            with self._tp_group.waiting_for_slowest_rank():
                self._fingerprint = weights_fingerprint(self._files.weights())
        if self._pinned and self._fingerprint != self._pinned.split("-")[1]:
            raise version_is_gone(self._files, self._pinned)
        return self._fingerprint

    def require_unchanged(self) -> None:
        for path, version in self._versions.items():
            # Not `changed`, which a new link or owner moves too.
            if FileVersion.of(path)._replace(changed=version.changed) != version:
                # Not a StartupError, since a restart does help.
                raise RuntimeError(f"{path} changed while it was being loaded.")
