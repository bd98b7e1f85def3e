"""Loads a rank's decoder for the CPU kernels by way of the weight store."""

from collections.abc import Callable
from importlib.metadata import version
from typing import NamedTuple

from gpu_workers.backends.cpu.backend import CpuBackend
from gpu_workers.distributed.group import TensorParallelGroup
from gpu_workers.models.architecture import Architecture
from gpu_workers.models.decoder import Decoder
from gpu_workers.weights.store import WeightStore
from tokenline.runtime.fingerprints import fingerprint_of, release_fingerprint, tokenizer_fingerprint
from tokenline.runtime.model_files import ModelFiles

# They read a checkpoint's bytes.
_READERS = ("gguf", "safetensors", "torch")


class StoredDecoder(NamedTuple):
    decoder: Decoder
    mapped_bytes: int


def store_key(
    files: ModelFiles,
    weights_fingerprint: str,
    architecture: Architecture,
    backend: CpuBackend,
    tp_group: TensorParallelGroup,
) -> str:
    """Of all that packing depends on. Every CPU path packs alike."""
    return weights_fingerprint + fingerprint_of(
        [
            # It covers the files that say how a checkpoint is quantized.
            tokenizer_fingerprint(files),
            files.config,
            architecture.max_model_len,
            backend.dtype,
            [tp_group.rank, tp_group.size],
            release_fingerprint(),
            [version(library) for library in _READERS],
        ]
    )


def load_through_store(
    store: WeightStore, key: str, backend: CpuBackend, pack: Callable[[], Decoder]
) -> StoredDecoder:
    def pack_with_totals() -> tuple[Decoder, int, int]:
        return pack(), backend.weight_bytes, backend.widest_input

    (decoder, backend.weight_bytes, backend.widest_input), mapped_bytes = store.get(key, pack_with_totals)
    backend.end_packing()
    return StoredDecoder(decoder, mapped_bytes)
