"""Finds the files with which a worker loads exactly one version, whatever has become of its source."""

from gpu_workers.checkpoint_version import version_is_gone
from gpu_workers.stored_weights import has_every_rank
from gpu_workers.weights.store import WeightStore
from tokenline.errors import StartupError
from tokenline.runtime.fingerprints import tokenizer_fingerprint
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.model_snapshots import open_snapshot
from tokenline.runtime.settings import Settings


def files_for_version(settings: Settings, version: str, store: WeightStore | None) -> ModelFiles:
    """A snapshot if the store has the weights. Otherwise the source, which the load then checks."""
    of_tokenizer, of_weights, *_ = version.split("-")
    snapshot = open_snapshot(settings, of_tokenizer)
    if store and snapshot and has_every_rank(store, snapshot, of_weights, settings):
        return snapshot
    try:
        files = ModelFiles.of(settings)
    except StartupError as error:
        raise StartupError(f"The weight store does not have the version {version}. {error}") from error
    if tokenizer_fingerprint(files) != of_tokenizer:
        raise version_is_gone(files, version)
    return files
