"""Loads a rank's decoder for the CPU kernels by way of the weight store."""

from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from typing import NamedTuple

from gpu_workers.backends.cpu.backend import CpuBackend
from gpu_workers.models.architecture import Architecture
from gpu_workers.models.config import NeedsFallback
from gpu_workers.models.decoder import Decoder
from gpu_workers.models.registry import describe
from gpu_workers.weights.store import WeightStore
from tokenline.runtime.fingerprints import fingerprint_of, release_fingerprint, tokenizer_fingerprint
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.settings import ROUNDED_AT_LOAD, Settings

# They read a checkpoint's bytes.
_READERS = ("gguf", "safetensors", "torch")


class StoredDecoder(NamedTuple):
    decoder: Decoder
    mapped_bytes: int


def store_key(
    files: ModelFiles, weights_fingerprint: str, architecture: Architecture, settings: Settings, rank: int
) -> str:
    """Of all that packing depends on. Every CPU path packs alike. A launcher relies on how it begins."""
    return weights_fingerprint + fingerprint_of(
        [
            # It covers the files that say how a checkpoint is quantized.
            tokenizer_fingerprint(files),
            files.config,
            architecture.max_model_len,
            rounding_of(settings),
            [rank, settings.tensor_parallel],
            release_fingerprint(),
            [version(library) for library in _READERS],
        ]
    )


def rounding_of(settings: Settings) -> str | None:
    return settings.quantize if settings.quantize in ROUNDED_AT_LOAD else None


def describe_within_context(files: ModelFiles, settings: Settings) -> Architecture:
    """Tables by position are made only as long as the context, and LongRoPE picks its factors by it."""
    architecture = describe(files.config)
    max_model_len = min(architecture.max_model_len, settings.max_total_tokens or architecture.max_model_len)
    return replace(architecture, max_model_len=max_model_len)


def has_every_rank(
    store: WeightStore, files: ModelFiles, weights_fingerprint: str, settings: Settings
) -> bool:
    try:
        architecture = describe_within_context(files, settings)
    except NeedsFallback:
        return False
    ranks = range(settings.tensor_parallel)
    return all(
        store.has(store_key(files, weights_fingerprint, architecture, settings, rank)) for rank in ranks
    )


def load_through_store(
    store: WeightStore, key: str, backend: CpuBackend, pack: Callable[[], Decoder]
) -> StoredDecoder:
    def pack_with_totals() -> tuple[Decoder, int, int]:
        return pack(), backend.weight_bytes, backend.widest_input

    (decoder, backend.weight_bytes, backend.widest_input), mapped_bytes = store.get(key, pack_with_totals)
    backend.end_packing()
    return StoredDecoder(decoder, mapped_bytes)
