"""What a spare process does while it waits: all of a worker's start-up that takes long and holds little."""

from contextlib import suppress
from importlib import import_module
from typing import NamedTuple

from gpu_workers.engine.grammar_warm_up import warm_up_grammars
from gpu_workers.models.config import NeedsFallback
from gpu_workers.models.registry import describe
from tokenline.errors import StartupError
from tokenline.runtime.fingerprints import release_fingerprint, tokenizer_fingerprint
from tokenline.runtime.grammars import Grammars
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.settings import Settings


class Preloaded(NamedTuple):
    """Of the launcher's own model. The spare may come to run another."""

    settings: Settings
    files: ModelFiles
    tokenizer_fingerprint: str
    grammars: Grammars


def preload(settings: Settings, rank: int) -> Preloaded | None:
    # Now, while the source on disk is what has been imported.
    release_fingerprint()
    # Those files may have been overwritten or removed since new weights took their place.
    with suppress(StartupError, OSError):
        return _preload(settings, ModelFiles.of(settings), rank)
    return None


def _preload(settings: Settings, files: ModelFiles, rank: int) -> Preloaded | None:
    fingerprint = tokenizer_fingerprint(files)
    try:
        vocab_size = describe(files.config).vocab_size
    except NeedsFallback:
        import_module("gpu_workers.backends.fallback.loader")
        return None
    if files.is_gguf:
        import_module("gpu_workers.weights.gguf.reader")
    grammars = Grammars(files, vocab_size)
    if rank == 0:
        warm_up_grammars(files, grammars.matcher)
    return Preloaded(settings, files, fingerprint, grammars)
