"""Fingerprints of a model's files, its settings and the code, for stages, stored requests and clients."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from functools import cache
from importlib.metadata import version
from pathlib import Path

from tokenline.runtime.cores import usable_cores
from tokenline.runtime.file_digests import file_digest, sampled_pages
from tokenline.runtime.model_files import QUANTIZATION_FILES, ModelFiles
from tokenline.runtime.settings import Settings

_HEX_DIGITS = 16
_MAX_THREADS = 8
# Stored requests depend on this list, so it never changes.
_FORMAT_1_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "model.safetensors.index.json",
)
_TOKENIZER_PATTERNS = (
    *_FORMAT_1_FILES,
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.json",
    "processor_config.json",
    *QUANTIZATION_FILES,
)
_PACKAGES = ("broker", "detokenizer", "gateway", "gpu_workers", "tokenizer_workers", "tokenline")
# They turn a request into a prompt and a grammar.
_TEXT_LIBRARIES = ("jinja2", "llguidance", "tokenizers", "transformers")
_SOURCE_SUFFIXES = (".py", ".h", ".cpp")


def fingerprint_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:_HEX_DIGITS]


@cache
def release_fingerprint() -> str:
    """Covers the code, since two commits can have one version number."""
    root = Path(__file__).parents[2]
    digest = hashlib.sha256(version("tokenline").encode())
    for package in _PACKAGES:
        for path in sorted((root / package).rglob("*")):
            if path.suffix in _SOURCE_SUFFIXES:
                digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:_HEX_DIGITS]


class TemplateFingerprint:
    """Of what `tokenizer_fingerprint` leaves out of how a chat becomes a prompt, and a reply is parsed."""

    def __init__(self, files: ModelFiles, settings: Settings) -> None:
        own_template = settings.chat_template.read_bytes() if settings.chat_template else b""
        templates = (
            [own_template] if own_template else [path.read_bytes() for _, path in _tokenizer_files(files)]
        )
        self._reads_date = any(b"strftime_now" in template for template in templates)
        self._pinned_date = settings.template_date
        self._of_settings = fingerprint_of(
            [
                hashlib.sha256(own_template).hexdigest(),
                json.loads(settings.default_chat_template_kwargs or "{}"),
                settings.tool_call_parser,
                settings.reasoning_parser,
                settings.trust_remote_code,
                [version(library) for library in _TEXT_LIBRARIES],
            ]
        )

    def on(self, today: date) -> str:
        """A template that writes the date makes other prompts every day, unless that is pinned."""
        template_date = self._pinned_date or (today if self._reads_date else None)
        return fingerprint_of([self._of_settings, template_date])


def _tokenizer_files(files: ModelFiles) -> Iterator[tuple[Path, Path]]:
    """Each one's name within its folder, and its path."""
    # One host's cache may have a file that is not used, and another's not.
    unused = files.unused_files()
    for pattern in (pattern for pattern in _TOKENIZER_PATTERNS if pattern not in unused):
        folder = files.folder_of(pattern)
        for path in sorted(filter(Path.is_file, folder.glob(pattern))):
            yield path.relative_to(folder), path


def tokenizer_fingerprint(files: ModelFiles) -> str:
    digest = hashlib.sha256()
    for name, path in _tokenizer_files(files):
        # A template is chosen by its name.
        digest.update(bytes(name))
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:_HEX_DIGITS]


def weights_fingerprint(paths: Iterable[Path]) -> str:
    """Covers every byte. Only the first call for a file takes long."""
    with ThreadPoolExecutor(min(_MAX_THREADS, usable_cores())) as pool:
        digests = "".join(pool.map(file_digest, paths))
    return hashlib.sha256(digests.encode()).hexdigest()[:_HEX_DIGITS]


def format_1_fingerprint(files: ModelFiles, dtype_name: str) -> str:
    """What stored format 1 has for this model. It covers only a sample of the weights."""
    tokenizer, weights = hashlib.sha256(), hashlib.sha256()
    for name in _FORMAT_1_FILES:
        if (path := files.folder_of(name) / name).exists():
            tokenizer.update(path.read_bytes())
    for path in files.weights():
        weights.update(str(path.stat().st_size).encode())
        with path.open("rb") as file:
            weights.update(sampled_pages(file))
    return f"{tokenizer.hexdigest()[:_HEX_DIGITS]}-{weights.hexdigest()[:_HEX_DIGITS]}-{dtype_name}"
