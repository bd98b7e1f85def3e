"""Fingerprints a model's files, so that stages and stored requests can tell whether they have the same."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from tokenline.runtime.model_files import ModelFiles

_TOKENIZER_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "model.safetensors.index.json",
]


def tokenizer_fingerprint(files: ModelFiles) -> str:
    digest = hashlib.sha256()
    for name in _TOKENIZER_FILES:
        if (files.folder / name).exists():
            digest.update((files.folder / name).read_bytes())
    return digest.hexdigest()[:16]


def weights_fingerprint(paths: Iterable[Path]) -> str:
    """Hashes 256 evenly spaced pages of each file, since reading it all would slow every start."""
    digest = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        digest.update(str(size).encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(4096, size // 256)):
                file.seek(offset)
                digest.update(file.read(4096))
    return digest.hexdigest()[:16]
