"""Fingerprints the weights' files, and makes sure that they are the ones that were loaded."""

from pathlib import Path

from gpu_workers.distributed.group import TensorParallelGroup
from tokenline.runtime.file_digests import FileVersion
from tokenline.runtime.fingerprints import weights_fingerprint
from tokenline.runtime.model_files import ModelFiles


class CheckpointVersion:
    def __init__(self, files: ModelFiles, tp_group: TensorParallelGroup) -> None:
        self._files = files
        self._tp_group = tp_group
        self._versions: dict[Path, FileVersion] = {}
        self._fingerprint = ""

    def note(self) -> None:
        """Before anything reads them. It fetches them."""
        self._versions = {path: FileVersion.of(path) for path in self._files.weights()}

    def fingerprint(self) -> str:
        """The first call waits for every rank."""
        if not self._fingerprint:
            with self._tp_group.waiting_for_slowest_rank():
                self._fingerprint = weights_fingerprint(self._files.weights())
        return self._fingerprint

    def require_unchanged(self) -> None:
        for path, version in self._versions.items():
            # Not `changed`, which a new link or owner moves too.
            if FileVersion.of(path)._replace(changed=version.changed) != version:
                # Not a StartupError, since a restart does help.
                raise RuntimeError(f"{path} changed while it was being loaded.")
