"""Finds a model's files, in a folder or on the Hugging Face hub, or makes them from a GGUF file."""

import json
import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from huggingface_hub import hf_hub_download, list_repo_files, try_to_load_from_cache

from tokenline.errors import StartupError
from tokenline.runtime.gguf.cache import cached_folder
from tokenline.runtime.gguf.choice import advice, models_among
from tokenline.runtime.gguf.source import GgufSource, find_gguf
from tokenline.runtime.hub import hub_errors, snapshot
from tokenline.runtime.settings import Settings

if TYPE_CHECKING:
    from tokenline.runtime.gguf.header import GgufHeader

logger = logging.getLogger(__name__)

# With --tokenizer, these come from there.
_TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "chat_template.json",
    "processor_config.json",
]
# Where ModelOpt, AutoGPTQ and AutoAWQ say how they quantized, if config.json does not.
QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
METADATA_FILES = [
    "config.json",
    "generation_config.json",
    *_TOKENIZER_FILES,
    *QUANTIZATION_FILES,
    "model.safetensors.index.json",
    "pytorch_model.bin.index.json",
]
# How long a model that is in the cache waits for small files that the cache lacks.
_COMPLETION_SECONDS = 10
# Transformers loads the first of these that a model has.
_CHECKPOINTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def read_json(path: Path) -> dict[str, Any]:
    """An absent file reads as empty."""
    try:
        content = json.loads(path.read_bytes()) if path.exists() else {}
    except (OSError, ValueError) as error:
        raise StartupError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"Cannot read {path}: it does not hold a JSON object.")
    return content


class ModelFiles:
    """The small files are there once this is built; weights are fetched when asked for."""

    def __init__(
        self, name: str, with_code: bool = False, revision: str | None = None, tokenizer: str | None = None
    ) -> None:
        self.name = name
        self._revision = revision
        has_other_tokenizer = tokenizer is not None and tokenizer != name
        self._tokenizer_folder = _find_tokenizer(str(tokenizer), with_code) if has_other_tokenizer else None
        self._patterns = [*METADATA_FILES, "*.py"] if with_code else METADATA_FILES
        local = Path(os.path.expanduser(name))
        self._gguf = find_gguf(name, revision)
        self._on_hub = not self._gguf and not local.is_dir()
        if self._on_hub and name.startswith(("/", ".", "~")):
            raise StartupError(f"The model folder {name} does not exist.")
        self.folder = _folder_for_gguf(self._gguf, not has_other_tokenizer) if self._gguf else local
        if self._on_hub:
            self._fetch_metadata()
        for required in ("config.json", "tokenizer.json"):
            if not self._has(required):
                self._refuse_if_gguf_only()
                raise StartupError(f"The model {name} has no {required}.")
        self._config = self.read_json("config.json")
        self._weights: list[Path] = []

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(settings.model, settings.trust_remote_code, settings.revision, settings.tokenizer)

    @property
    def tokenizer_folder(self) -> Path:
        return self._tokenizer_folder or self.folder

    @property
    def is_hub_snapshot(self) -> bool:
        """Then its files never change."""
        return self._on_hub and self._tokenizer_folder is None

    @property
    def is_gguf(self) -> bool:
        return self._gguf is not None

    @property
    def has_gguf_tokenizer(self) -> bool:
        return self.is_gguf and self._tokenizer_folder is None

    @cached_property
    def gguf(self) -> "GgufHeader | None":
        """Fetches the weights. The tokenizer's lists, which take tens of megabytes, are left out."""
        if not self._gguf:
            return None
        from tokenline.runtime.gguf.header import read_gguf

        header = read_gguf(self.weights()[0])
        metadata = {
            key: value
            for key, value in header.metadata.items()
            if not (key.startswith("tokenizer.") and isinstance(value, list))
        }
        return replace(header, metadata=metadata)

    @property
    def config(self) -> dict[str, Any]:
        return self._config

    def read_json(self, name: str) -> dict[str, Any]:
        return read_json(self.folder_of(name) / name)

    def folder_of(self, name: str) -> Path:
        return self.tokenizer_folder if name in _TOKENIZER_FILES else self.folder

    def weights(self) -> list[Path]:
        """The files that Transformers would load, or the parts of a GGUF model."""
        if self._gguf:
            return self._gguf.paths()
        if not self._weights:
            names = self._download_weights() if self._on_hub else self._find_weights()
            self._weights = [self.folder / name for name in names]
        return self._weights

    def has_chat_template(self) -> bool:
        return self._tokenizer_has_chat_template() or bool(self.processor_chat_template())

    def unused_files(self) -> set[str]:
        """Those that the tokenizer's other files make of no account."""
        unused = set()
        if "added_tokens_decoder" in self.read_json("tokenizer_config.json"):
            unused.add("added_tokens.json")
        if self._tokenizer_has_chat_template():
            unused |= {"chat_template.json", "processor_config.json"}
        return unused

    def processor_chat_template(self) -> str | None:
        """A multimodal model may keep its template where only its processor looks."""
        for name in ("processor_config.json", "chat_template.json"):
            template = self.read_json(name).get("chat_template")
            if isinstance(template, str):
                return template
            if template is not None:
                raise StartupError(f"`chat_template` in {self.tokenizer_folder / name} must be a string.")
        return None

    def _tokenizer_has_chat_template(self) -> bool:
        return bool(self.read_json("tokenizer_config.json").get("chat_template")) or self._has(
            "chat_template.jinja"
        )

    def _has(self, name: str) -> bool:
        return (self.folder_of(name) / name).is_file()

    def _refuse_if_gguf_only(self) -> None:
        names: list[str] = []
        if self._on_hub:
            with suppress(StartupError), self._hub_errors():
                names = list_repo_files(self.name, revision=self.folder.name)
        if (models := models_among(names)) and not set(names).intersection(_CHECKPOINTS):
            raise StartupError(f"{self.name} holds GGUF files. {advice(models, self.name)}")

    def _checkpoints(self) -> tuple[str, ...]:
        named = self.read_json("config.json").get("transformers_weights")
        return _CHECKPOINTS if named is None else (self._file_name(named, "config.json"),)

    def _first_checkpoint(self, exists: Callable[[str], bool]) -> str:
        checkpoints = self._checkpoints()
        if found := next(filter(exists, checkpoints), None):
            return found
        self._refuse_if_gguf_only()
        raise StartupError(f"The model {self.name} has no weights: it needs {' or '.join(checkpoints)}.")

    def _shards(self, checkpoint: str) -> list[str]:
        if not checkpoint.endswith(".index.json"):
            return [checkpoint]
        weight_map = self.read_json(checkpoint).get("weight_map")
        if not weight_map or not isinstance(weight_map, dict):
            raise StartupError(f"{self.folder / checkpoint} has no `weight_map`.")
        return sorted({self._file_name(shard, checkpoint) for shard in weight_map.values()})

    def _file_name(self, name: object, source: str) -> str:
        if not isinstance(name, str) or name.startswith("/") or ".." in name.split("/"):
            raise StartupError(f"{self.folder / source} names {name!r}, which is not a file of the model.")
        return name

    def _whole_checkpoints(self) -> Iterator[str]:
        for checkpoint in self._checkpoints():
            # A damaged index matters only if it is the one to load, which reports it.
            with suppress(StartupError):
                if self._has(checkpoint) and all(map(self._has, self._shards(checkpoint))):
                    yield checkpoint

    def _find_weights(self) -> list[str]:
        checkpoint = self._first_checkpoint(self._has)
        shards = self._shards(checkpoint)
        for shard in shards:
            if not self._has(shard):
                raise StartupError(f"The model {self.name} has no {shard}, which {checkpoint} names.")
        if f"{checkpoint}.index.json" in self._whole_checkpoints():
            logger.warning(
                "%s has both %s and shards. As in Transformers, the shards are not loaded; "
                "if they are newer, remove that file.",
                self.name,
                checkpoint,
            )
        return shards

    def _download_weights(self) -> list[str]:
        if cached := next(self._whole_checkpoints(), None):
            return self._shards(cached)
        with self._hub_errors():
            on_hub = set(list_repo_files(self.name, revision=self.folder.name))
        checkpoint = self._first_checkpoint(on_hub.__contains__)
        self._download(checkpoint)
        shards = self._shards(checkpoint)
        if missing := set(shards) - on_hub:
            raise StartupError(f"The model {self.name} has no {min(missing)}, which {checkpoint} names.")
        for shard in shards:
            self._download(shard)
        return shards

    def _download(self, name: str) -> None:
        if not self._has(name):
            logger.info("Downloading %s of %s", name, self.name)
            with self._hub_errors():
                hf_hub_download(self.name, name, revision=self.folder.name)

    def _fetch_metadata(self) -> None:
        # A whole model in the cache is used as it is: a restart then needs no network, and
        # cannot bring in a newer revision under requests that are half done.
        with self._hub_errors():
            cached = try_to_load_from_cache(self.name, "config.json", revision=self._revision)
        if isinstance(cached, str) and self._patterns == METADATA_FILES:
            self.folder = Path(cached).parent
            has_tokenizer = self._has("tokenizer.json") and self._has("tokenizer_config.json")
            if has_tokenizer and any(self._whole_checkpoints()):
                self._complete_metadata()
                return
        self.folder = self._snapshot(self._revision)

    def _complete_metadata(self) -> None:
        """Whoever filled the cache may have left out small files, as the cache's own listing then shows."""
        unused = self.unused_files() | set(_CHECKPOINTS)
        self._patterns = [pattern for pattern in self._patterns if pattern not in unused]
        problems = [f"The hub did not answer in {_COMPLETION_SECONDS} s."]

        def fetch() -> None:
            try:
                self._snapshot(self.folder.name)
                problems.clear()
            except StartupError as error:
                problems[0] = str(error)

        try:
            self._snapshot(self.folder.name, local_files_only=True)
        except StartupError:
            # A thread, since the hub's client has no deadline for a listing.
            thread = threading.Thread(target=fetch, daemon=True)
            thread.start()
            thread.join(_COMPLETION_SECONDS)
            if problems:
                logger.warning("Using only the files that are in the cache. %s", problems[0])

    def _snapshot(self, revision: str | None, local_files_only: bool = False) -> Path:
        with self._hub_errors():
            return snapshot(self.name, self._patterns, revision, local_files_only)

    def _hub_errors(self) -> AbstractContextManager[None]:
        return hub_errors(f"the model {self.name}", self._revision)


def _folder_for_gguf(source: GgufSource, with_tokenizer: bool) -> Path:
    def make() -> dict[str, bytes]:
        # Only now, since it is slow to import, and a restart does not get here.
        from tokenline.runtime.gguf.small_files import small_files

        with source.header() as header:
            return small_files(header, with_tokenizer)

    return cached_folder(f"{source.address} {with_tokenizer=}", source.version(), make)


def _find_tokenizer(name: str, with_code: bool) -> Path:
    folder = Path(os.path.expanduser(name))
    if not folder.is_dir():
        if folder.is_file():
            raise StartupError(f"--tokenizer takes a folder or a hub name, and {name} is a file.")
        if name.startswith(("/", ".", "~")):
            raise StartupError(f"The tokenizer folder {name} does not exist.")
        # Transformers may need config.json to tell the tokenizer's class.
        patterns = ["config.json", *_TOKENIZER_FILES, *(["*.py"] if with_code else [])]
        with hub_errors(f"the tokenizer {name}"):
            # As with a model, a restart must not bring in a newer revision.
            cached = try_to_load_from_cache(name, "tokenizer.json")
            revision = Path(cached).parent.name if isinstance(cached, str) else None
            folder = snapshot(name, patterns, revision)
    if not (folder / "tokenizer.json").is_file():
        raise StartupError(f"The tokenizer {name} has no tokenizer.json.")
    return folder
