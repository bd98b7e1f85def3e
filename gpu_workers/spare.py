"""What a spare process does while it waits: all of a worker's start-up that takes long and holds little."""

from importlib import import_module
from typing import NamedTuple

from gpu_workers.engine.grammar_warm_up import warm_up_grammars
from gpu_workers.models.config import NeedsFallback
from gpu_workers.models.registry import describe
from tokenline.runtime.fingerprints import release_fingerprint, tokenizer_fingerprint
from tokenline.runtime.grammars import Grammars
from tokenline.runtime.model_files import ModelFiles


class Preloaded(NamedTuple):
    """They are of use only if the files still have this fingerprint."""

    tokenizer_fingerprint: str
    grammars: Grammars


def preload(files: ModelFiles, rank: int) -> Preloaded | None:
    # Now, while the source on disk is what has been imported.
    release_fingerprint()
    fingerprint = tokenizer_fingerprint(files)
    try:
        vocab_size = describe(files.config).vocab_size
    except NeedsFallback:
        import_module("gpu_workers.backends.fallback.loader")
        return None
    if files.is_gguf:
        import_module("gpu_workers.weights.gguf.reader")
    if rank > 0:
        return None
    grammars = Grammars(files, vocab_size)
    warm_up_grammars(files, grammars.matcher)
    return Preloaded(fingerprint, grammars)
