"""Finds a model's files, in a folder or on the Hugging Face hub."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.utils.tqdm import tqdm

from tokenline.errors import StartupError

logger = logging.getLogger(__name__)

_NOT_FOUND_STATUSES = (401, 403, 404)
_METADATA_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "model.safetensors.index.json",
]


class ModelFiles:
    """The small files are there once this is built; weights are fetched when asked for."""

    def __init__(self, name: str, with_code: bool = False) -> None:
        self.name = name
        self._patterns = [*_METADATA_FILES, "*.py"] if with_code else _METADATA_FILES
        local = Path(name).expanduser()
        self._on_hub = not local.is_dir()
        if self._on_hub and name.startswith(("/", ".", "~")):
            raise StartupError(f"The model folder {name} does not exist.")
        self.folder = local
        if self._on_hub:
            self._fetch_metadata()
        for required in ("config.json", "tokenizer.json"):
            if not (self.folder / required).is_file():
                raise StartupError(f"The model {name} has no {required}.")
        self.config = self.read_json("config.json")

    def read_json(self, name: str) -> dict[str, Any]:
        """An absent file reads as empty."""
        path = self.folder / name
        try:
            content = json.loads(path.read_bytes()) if path.exists() else {}
        except (OSError, ValueError) as error:
            raise StartupError(f"Cannot read {path}: {error}") from error
        if not isinstance(content, dict):
            raise StartupError(f"Cannot read {path}: it does not hold a JSON object.")
        return content

    def weights(self) -> list[Path]:
        paths = self._weight_paths()
        for path in paths:
            if self._on_hub and not path.exists():
                logger.info("Downloading %s of %s", path.name, self.name)
                with self._hub_errors():
                    hf_hub_download(self.name, path.name, revision=self.folder.name)
            if not path.is_file():
                raise StartupError(
                    f"The model {self.name} has no {path.name}; only safetensors weights load."
                )
        return paths

    def has_chat_template(self) -> bool:
        in_config = self.read_json("tokenizer_config.json").get("chat_template")
        return bool(in_config) or (self.folder / "chat_template.jinja").exists()

    def _weight_paths(self) -> list[Path]:
        shards = self.read_json("model.safetensors.index.json").get("weight_map", {}).values()
        names = sorted(set(shards)) or ["model.safetensors"]
        return [self.folder / name for name in names]

    def _fetch_metadata(self) -> None:
        # A whole model in the cache is used as it is: a restart then needs no network, and
        # cannot bring in a newer revision under requests that are half done.
        with self._hub_errors():
            cached = try_to_load_from_cache(self.name, "config.json")
        if isinstance(cached, str) and self._patterns == _METADATA_FILES:
            self.folder = Path(cached).parent
            tokenizer = [self.folder / "tokenizer.json", self.folder / "tokenizer_config.json"]
            if all(path.exists() for path in tokenizer + self._weight_paths()):
                return
        with self._hub_errors():
            folder = snapshot_download(self.name, allow_patterns=self._patterns, tqdm_class=_NoProgress)
        self.folder = Path(folder)

    @contextmanager
    def _hub_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = error.__cause__ or error
            response = getattr(error, "response", None) or getattr(cause, "response", None)
            if isinstance(error, errors.GatedRepoError):
                problem = "it is gated. Accept its terms on the hub and set HF_TOKEN."
            elif isinstance(error, errors.RemoteEntryNotFoundError):
                problem = "it has no safetensors weights."
            elif (
                isinstance(error, errors.HFValidationError)
                or getattr(response, "status_code", 0) in _NOT_FOUND_STATUSES
            ):
                problem = "no such folder or hub name. Check the spelling, or set HF_TOKEN if it is private."
            else:
                problem = (str(cause).strip() or repr(cause)).splitlines()[0]
            raise StartupError(f"Cannot get the model {self.name}: {problem}") from error


class _NoProgress(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]
