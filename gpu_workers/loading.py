"""Builds a ready engine from a model's files: checks it, loads it and sizes its cache."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from gpu_workers.backends.interface import Backend, Capacity, Executor
from gpu_workers.backends.selection import select_backend
from gpu_workers.batch import Batch, Draw, Pick
from gpu_workers.block_pool import BLOCK_TOKENS, blocks_for
from gpu_workers.engine import Engine
from gpu_workers.memory import available_bytes
from gpu_workers.models.architecture import Architecture
from gpu_workers.models.checkpoint import Checkpoint
from gpu_workers.models.decoder import DecoderLoader
from gpu_workers.models.families import describe
from gpu_workers.scheduler import SchedulerLimits
from tokenline.errors import StartupError
from tokenline.model_files import ModelFiles, weights_fingerprint
from tokenline.settings import Settings

logger = logging.getLogger(__name__)

# Of the memory that is left once the weights are loaded.
_CACHE_SHARE = 0.5
# Multiply-adds in the longest step: about a second's work for a core or two.
_STEP_WORK = 80e9


@dataclass(frozen=True)
class LoadedModel:
    executor: Executor
    limits: SchedulerLimits
    backend: Backend
    kv_bytes: int
    fingerprint: str

    def run(self, batch: Batch, draws: list[Draw]) -> list[Pick]:
        self.executor.forward(batch)
        return self.executor.sample(draws)

    def engine(self) -> Engine:
        """Engines of one model share its cache, so use one at a time."""
        return Engine(self.limits, self.run)


def load_model(files: ModelFiles, settings: Settings) -> LoadedModel:
    architecture = describe(files.config)
    threads = settings.threads_per_worker
    backend = select_backend(settings.backend, threads)
    _check_weights_fit(architecture.parameters * backend.dtype.itemsize, settings)
    paths = files.weights()
    decoder = DecoderLoader(architecture, Checkpoint(paths), backend).load(_progress_log(files.name))

    step_tokens = settings.max_batch_tokens or _step_tokens(architecture, threads)
    sequences = min(settings.max_batch_size, step_tokens)
    block_bytes = backend.block_bytes(decoder.cache_shape)
    blocks = _cache_blocks(block_bytes, sequences * blocks_for(architecture.context), settings)
    capacity = Capacity(step_tokens, sequences, architecture.vocabulary, architecture.context, blocks)
    return LoadedModel(
        backend.prepare(decoder.forward, decoder.cache_shape, capacity),
        SchedulerLimits(blocks, architecture.context, step_tokens, sequences),
        backend,
        blocks * block_bytes,
        f"{weights_fingerprint(paths)}-{str(backend.dtype).removeprefix('torch.')}",
    )


def size_text(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def _check_weights_fit(weight_bytes: int, settings: Settings) -> None:
    if weight_bytes > (available := available_bytes()):
        raise StartupError(
            f"{settings.model} needs {size_text(weight_bytes)} for its weights, and {size_text(available)} "
            "of memory is available. Try a smaller model, fewer --workers or a higher memory limit."
        )


def _step_tokens(architecture: Architecture, threads: int) -> int:
    """Big enough to run the products at full speed, small enough that streams keep flowing."""
    return max(32, min(512, int(_STEP_WORK * threads / architecture.layer_parameters)))


def _cache_blocks(block_bytes: int, most_useful: int, settings: Settings) -> int:
    available = available_bytes()
    if settings.kv_cache_tokens is None:
        blocks = min(most_useful, int(available * _CACHE_SHARE / settings.workers) // block_bytes)
        return max(1, blocks)
    blocks = blocks_for(settings.kv_cache_tokens)
    if blocks * block_bytes > available:
        raise StartupError(
            f"--kv-cache-tokens {settings.kv_cache_tokens} needs {size_text(blocks * block_bytes)}, and "
            f"{size_text(available)} is available: room for {available // block_bytes * BLOCK_TOKENS} tokens."
        )
    return blocks


def _progress_log(name: str) -> Callable[[int, int], None]:
    logger.info("Loading %s", name)
    last = time.monotonic()

    def report(done: int, total: int) -> None:
        nonlocal last
        if time.monotonic() - last > 1:
            last = time.monotonic()
            logger.info("Loaded %d of %d layers", done, total)

    return report
