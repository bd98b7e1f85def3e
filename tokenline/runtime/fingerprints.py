"""Fingerprints a model's files, so that stages and stored requests can tell whether they have the same."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tokenline.runtime.cores import usable_cores
from tokenline.runtime.file_digests import file_digest, sampled_pages
from tokenline.runtime.model_files import ModelFiles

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
)


def tokenizer_fingerprint(files: ModelFiles) -> str:
    # One host's cache may have a file that is not used, and another's not.
    digest, unused = hashlib.sha256(), files.unused_files()
    for pattern in (pattern for pattern in _TOKENIZER_PATTERNS if pattern not in unused):
        folder = files.folder_of(pattern)
        for path in sorted(filter(Path.is_file, folder.glob(pattern))):
            # A template is chosen by its name.
            digest.update(bytes(path.relative_to(folder)))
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
