"""Builds a ready engine from a model's files: checks it, loads it and sizes its cache."""

import logging
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from gpu_workers.backends.interface import CPU, Backend, Executor, Weights
from gpu_workers.backends.selection import select_backend
from gpu_workers.batch import Batch, Draw, Pick
from gpu_workers.engine import Engine
from gpu_workers.group.collectives import Group, waiting_for_ranks
from gpu_workers.group.launch import Place
from gpu_workers.models.architecture import Architecture
from gpu_workers.models.checkpoint import Checkpoint
from gpu_workers.models.decoder_loader import DecoderLoader
from gpu_workers.models.families import describe
from gpu_workers.models.support import NoKernels
from gpu_workers.scheduler import SchedulerLimits
from gpu_workers.sizing import capacity_of, check_weights_fit, choose_limits, out_of_gpu_memory
from tokenline.grammars import Grammars
from tokenline.messages import RankStatus
from tokenline.model_files import ModelFiles, weights_fingerprint
from tokenline.settings import Settings

logger = logging.getLogger(__name__)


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
    try:
        return _load(files, settings, place or Place())
    except torch.OutOfMemoryError as error:
        raise out_of_gpu_memory() from error


def _load(files: ModelFiles, settings: Settings, place: Place) -> LoadedModel:
    group = Group(place.rank, settings.tensor_parallel)

    def join() -> None:
        if group.size > 1:
            timeouts = settings.unavailable_timeout, settings.stall_timeout / 2
            group.join(place.address, place.listener, timeouts)

    def check_fit(weight_bytes: int, device: torch.device = CPU) -> None:
        sharing = place.local_ranks if device == CPU else 1
        check_weights_fit(weight_bytes * sharing // group.size, device, settings)

    # Rank 0 checks the model before the others look at it, so that a problem is reported once.
    if place.rank > 0:
        join()
    try:
        architecture = describe(files.config)
    except NoKernels as reason:
        from gpu_workers.fallback.loader import load_fallback

        weights = load_fallback(files, settings, str(reason), check_fit)
    else:
        backend = select_backend(settings, architecture, place.gpu)
        check_fit(architecture.parameters * backend.dtype.itemsize, backend.device)
        if group.rank == 0:
            join()
        progress = _progress_log(files.name) if group.rank == 0 else lambda done, total: None
        weights = load_weights(architecture, Checkpoint(files.weights()), backend, group, progress)

    fingerprint = f"{weights_fingerprint(files.weights())}-{str(weights.dtype).removeprefix('torch.')}"
    # Also the point at which every rank has loaded, so that free memory means something.
    group.require_same(model=f"{files.tokenizer_fingerprint()}-{fingerprint}", backend=weights.backend)
    weights = replace(weights, deterministic=all(group.collect(weights.deterministic)))
    limits = choose_limits(weights, settings, group)
    executor = weights.prepare(capacity_of(weights, limits))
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


def load_weights(
    architecture: Architecture,
    checkpoint: Checkpoint,
    backend: Backend,
    group: Group,
    progress: Callable[[int, int], None],
) -> Weights:
    decoder = DecoderLoader(architecture, checkpoint, backend, group.rank, group.size).load(progress)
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
        warm_up=lambda capacity: backend.warm_up(decoder.forward, decoder.cache_shape, capacity, group),
        device=backend.device,
    )


def _progress_log(name: str) -> Callable[[int, int], None]:
    logger.info("Loading %s", name)
    last = time.monotonic()

    def report(done: int, total: int) -> None:
        nonlocal last
        if time.monotonic() - last > 1:
            last = time.monotonic()
            logger.info("Loaded %d of %d layers", done, total)

    return report
