"""A GGUF model on the hub, named as REPO:Q4_K_M."""

import json
import logging
import re
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from huggingface_hub import constants, hf_hub_download, list_repo_files, model_info
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from tokenline.errors import StartupError
from tokenline.runtime.gguf import cache
from tokenline.runtime.gguf.choice import choose, matches, type_of
from tokenline.runtime.gguf.parts import part_names
from tokenline.runtime.hub import hub_errors, open_remote

if TYPE_CHECKING:
    from tokenline.runtime.gguf.header import GgufHeader

logger = logging.getLogger(__name__)

_COMMIT = re.compile(r"[0-9a-f]{40}")
# A config is partly in tensors, such as the rotary factors.
_SMALL_TENSOR_BYTES = 64 << 10


class HubGguf:
    """The commit that the hub's cache has for the revision is kept to.

    A restart then needs no network, and cannot bring in newer weights under requests that are half done.
    """

    def __init__(self, repo: str, wanted: str, revision: str | None, cached_only: bool) -> None:
        self._repo = repo
        self._revision = revision
        with self._hub_errors():
            validate_repo_id(repo)
        self._storage = Path(constants.HF_HUB_CACHE) / repo_folder_name(repo_id=repo, repo_type="model")
        self._ref = self._storage / "refs" / (revision or constants.DEFAULT_REVISION)
        self._commit = self._cached_commit()
        names = self._known_names(wanted) if self._commit else []
        is_known = bool(matches(names, wanted))
        if not is_known:
            if cached_only:
                raise StartupError(f"{repo}:{wanted} is not in the hub's cache.")
            names = self._ask_hub()
        self._parts = part_names(choose(names, wanted, repo))
        if missing := set(self._parts) - set(names):
            raise StartupError(
                f"{repo} has no {min(missing)}, a part of a model in {len(self._parts)} files."
            )
        if not is_known:
            self._keep_to_commit(names)
        self.address = f"{repo}:{self._parts[0]}"

    @property
    def first_part(self) -> Path:
        return self._snapshot / self._parts[0]

    def version(self) -> bytes:
        return self._commit.encode()

    @contextmanager
    def header(self) -> Iterator["GgufHeader"]:
        """Stages with no use for the weights download none, and a model that cannot load fails early."""
        from tokenline.runtime.gguf.header import read_parts

        header = read_parts(tuple(self._snapshot / part for part in self._parts), self._open)
        with tempfile.TemporaryDirectory() as folder:
            for index, (name, tensor) in enumerate(header.tensors.items()):
                is_small = tensor.num_bytes <= _SMALL_TENSOR_BYTES and not name.startswith("blk.")
                if is_small and not tensor.path.is_file():
                    copy = Path(folder, str(index))
                    with self._open(tensor.path, buffer_bytes=_SMALL_TENSOR_BYTES) as file:
                        file.seek(tensor.offset)
                        copy.write_bytes(file.read(tensor.num_bytes))
                    header.tensors[name] = replace(tensor, path=copy, offset=0)
            yield header

    def paths(self) -> list[Path]:
        for part in self._parts:
            if not (self._snapshot / part).is_file():
                logger.info("Downloading %s of %s", part, self._repo)
                with self._hub_errors():
                    hf_hub_download(self._repo, part, revision=self._commit)
        return [self._snapshot / part for part in self._parts]

    @property
    def _snapshot(self) -> Path:
        return self._storage / "snapshots" / self._commit

    def _open(self, path: Path, buffer_bytes: int = 4 << 20) -> BinaryIO:
        if path.is_file():
            return path.open("rb")
        return open_remote(self._repo, str(path.relative_to(self._snapshot)), self._commit, buffer_bytes)

    def _cached_commit(self) -> str:
        if self._revision and _COMMIT.fullmatch(self._revision):
            return self._revision
        try:
            commit = self._ref.read_text().strip()
        except (OSError, ValueError):
            return ""
        return commit if _COMMIT.fullmatch(commit) else ""

    def _known_names(self, wanted: str) -> list[str]:
        if listing := cache.recall(f"{self._repo}@{self._commit}", b""):
            return list(json.loads(listing))
        # Another program filled the cache. A file that is not there might match better, unless this is exact.
        files = {str(path.relative_to(self._snapshot)) for path in self._snapshot.rglob("*.gguf")}
        return [
            name
            for name in files
            if files.issuperset(part_names(name))
            and (type_of(name) == wanted.upper() or wanted in part_names(name))
        ]

    def _ask_hub(self) -> list[str]:
        with self._hub_errors():
            self._commit = str(model_info(self._repo, revision=self._revision).sha)
            names = list_repo_files(self._repo, revision=self._commit)
        return [name for name in names if not name.startswith("/") and ".." not in name.split("/")]

    def _keep_to_commit(self, names: list[str]) -> None:
        cache.remember(f"{self._repo}@{self._commit}", b"", json.dumps(names))
        if self._cached_commit() != self._commit:
            with self._hub_errors():
                # The hub's tools take a ref without its folder for damage.
                self._snapshot.mkdir(parents=True, exist_ok=True)
                cache.write_atomically(self._ref, self._commit.encode())

    def _hub_errors(self) -> AbstractContextManager[None]:
        return hub_errors(f"the model {self._repo}", self._revision)
