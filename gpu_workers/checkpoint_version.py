"""Fingerprints the weights' files, and makes sure that they are the ones that were loaded."""

from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from gpu_workers.distributed.group import TensorParallelGroup
from tokenline.runtime.file_digests import FileVersion
from tokenline.runtime.fingerprints import weights_fingerprint
from tokenline.runtime.model_files import ModelFiles

# How often ranks tell each other whether they are still hashing.
_HASHING_REPORT_SECONDS = 0.25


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
            with ThreadPoolExecutor(1) as pool:
                hashing = pool.submit(weights_fingerprint, self._files.weights())
                # A rank with no cached digests may read for longer than a collective may wait.
                while not all(self._tp_group.all_gather_json(hashing.done())):
                    wait([hashing], _HASHING_REPORT_SECONDS)
            self._fingerprint = hashing.result()
        return self._fingerprint

    def require_unchanged(self) -> None:
        for path, version in self._versions.items():
            # Not `changed`, which a new link or owner moves too.
            if FileVersion.of(path)._replace(changed=version.changed) != version:
                # Not a StartupError, since a restart does help.
                raise RuntimeError(f"{path} changed while it was being loaded.")
