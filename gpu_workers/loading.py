"""Builds a ready engine from a model's files: checks it, loads it and sizes its cache."""

import logging
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass

from gpu_workers.backends.interface import Capacity, Executor, Weights
from gpu_workers.backends.selection import select_backend
from gpu_workers.batch import Batch, Draw, Pick
from gpu_workers.block_pool import BLOCK_TOKENS, blocks_for
from gpu_workers.engine import Engine
from gpu_workers.group.collectives import Group, waiting_for_ranks
from gpu_workers.group.launch import Place
from gpu_workers.memory import available_bytes
from gpu_workers.models.architecture import Architecture
from gpu_workers.models.checkpoint import Checkpoint
from gpu_workers.models.decoder_loader import DecoderLoader
from gpu_workers.models.families import describe
from gpu_workers.models.support import NoKernels
from gpu_workers.scheduler import SchedulerLimits
from tokenline.errors import StartupError
from tokenline.grammars import Grammars
from tokenline.messages import RankStatus
from tokenline.model_files import ModelFiles, weights_fingerprint
from tokenline.settings import Settings

logger = logging.getLogger(__name__)

# Of the memory that is left once the weights are loaded.
_CACHE_SHARE = 0.5


@dataclass(frozen=True)
class LoadedModel:
    weights: Weights
    executor: Executor
    limits: SchedulerLimits
    group: Group
    ranks: tuple[RankStatus, ...]
    fingerprint: str
    grammars: Grammars

    def engine(self) -> Engine:
        """For rank 0. Engines of one model share its cache, so use one at a time."""
        return Engine(self.limits, self.run, self.grammars.matcher)

    def run(self, batch: Batch, draws: list[Draw]) -> list[Pick]:
        self.forward(batch)
        return self.executor.sample(draws)

    def forward(self, batch: Batch | None) -> bool:
        """Runs rank 0's batch, if it gave one. Without, the ranks only show each other that they live."""
        if self.group.size > 1 and (payload := self.group.announce(batch.to_bytes() if batch else b"")):
            with waiting_for_ranks():
                self.executor.forward(batch or Batch.from_bytes(payload))
            return True
        if batch:
            self.executor.forward(batch)
        return batch is not None


def load_model(files: ModelFiles, settings: Settings, place: Place | None = None) -> LoadedModel:
    place = place or Place()
    group = Group(place.rank, settings.tensor_parallel)

    def join() -> None:
        if group.size > 1:
            timeouts = settings.unavailable_timeout, settings.stall_timeout / 2
            group.join(place.address, place.listener, timeouts)

    def check_fit(weight_bytes: int) -> None:
        _check_weights_fit(weight_bytes * place.local_ranks // group.size, settings)

    # Rank 0 checks the model before the others look at it, so that a problem is reported once.
    if place.rank > 0:
        join()
    try:
        architecture = describe(files.config)
    except NoKernels as reason:
        from gpu_workers.fallback.loader import load_fallback

        weights = load_fallback(files, settings, str(reason), check_fit)
    else:
        weights = _load_family(architecture, files, settings, group, check_fit, join)

    fingerprint = f"{weights_fingerprint(files.weights())}-{str(weights.dtype).removeprefix('torch.')}"
    # Also the point at which every rank has loaded, so that free memory means something.
    group.require_same(model=f"{files.tokenizer_fingerprint()}-{fingerprint}", backend=weights.backend)
    limits = _limits(weights, settings, group)
    capacity = Capacity(
        limits.step_tokens, limits.output_rows, weights.vocabulary, weights.context, limits.blocks
    )
    executor = weights.prepare(capacity)
    own = [
        group.rank,
        os.getpid(),
        socket.gethostname(),
        weights.weight_bytes,
        limits.blocks * weights.block_bytes,
    ]
    ranks = tuple(RankStatus(*fields) for fields in group.collect(own))
    grammars = Grammars(files, weights.vocabulary)
    return LoadedModel(weights, executor, limits, group, ranks, fingerprint, grammars)


def _load_family(
    architecture: Architecture,
    files: ModelFiles,
    settings: Settings,
    group: Group,
    check_fit: Callable[[int], None],
    join: Callable[[], None],
) -> Weights:
    backend = select_backend(settings)
    check_fit(architecture.parameters * backend.dtype.itemsize)
    if group.rank == 0:
        join()
    loader = DecoderLoader(architecture, Checkpoint(files.weights()), backend, group.rank, group.size)
    decoder = loader.load(_progress_log(files.name) if group.rank == 0 else lambda done, total: None)
    return Weights(
        backend=backend.name,
        deterministic=backend.deterministic,
        dtype=backend.dtype,
        pace=backend.pace,
        weight_bytes=backend.weight_bytes,
        block_bytes=backend.block_bytes(decoder.cache_shape),
        vocabulary=architecture.vocabulary,
        context=architecture.context,
        work_per_token=architecture.layer_parameters // group.size,
        prepare=lambda capacity: backend.prepare(decoder.forward, decoder.cache_shape, capacity, group),
    )


def size_text(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def _check_weights_fit(weight_bytes: int, settings: Settings) -> None:
    if weight_bytes > (available := available_bytes()):
        raise StartupError(
            f"{settings.model} needs {size_text(weight_bytes)} for its weights, and {size_text(available)} "
            "of memory is available. Try a smaller model, fewer --workers, a higher memory limit, "
            "or --tensor-parallel with ranks on several hosts."
        )


def _limits(weights: Weights, settings: Settings, group: Group) -> SchedulerLimits:
    """What every rank can manage."""
    pace = weights.pace
    step_tokens = settings.max_batch_tokens or pace.step_rows(weights.work_per_token)
    sequences = min(settings.max_batch_size, step_tokens)
    blocks = _cache_blocks(max(1, weights.block_bytes), sequences * blocks_for(weights.context), settings)
    prefill = settings.max_prefill_tokens or pace.prefill_rows
    everyone = group.collect(
        [blocks, weights.context, step_tokens, sequences, prefill, settings.speculate, pace.spare_rows]
    )
    return SchedulerLimits(*map(min, zip(*everyone, strict=True)))


def _cache_blocks(block_bytes: int, most_useful: int, settings: Settings) -> int:
    available = available_bytes()
    if settings.kv_cache_tokens is None:
        own_bytes = int(available * _CACHE_SHARE / settings.workers / settings.tensor_parallel)
        return max(1, min(most_useful, own_bytes // block_bytes))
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
