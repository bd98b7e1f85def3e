"""Builds a model runner from a model's files: checks the model, loads it and sizes its cache."""

import logging
import os
import socket
import time
from collections.abc import Callable
from dataclasses import replace

import torch

from gpu_workers.backends.interface import CPU, Backend, LoadedWeights
from gpu_workers.backends.selection import select_backend
from gpu_workers.distributed.group import TensorParallelGroup
from gpu_workers.distributed.launch import RankInfo
from gpu_workers.limits import batch_limits, cache_bytes, choose_scheduler_config
from gpu_workers.memory import check_weights_fit, out_of_gpu_memory
from gpu_workers.model_runner import ModelRunner
from gpu_workers.models.architecture import Architecture
from gpu_workers.models.config import NeedsFallback
from gpu_workers.models.decoder_loader import DecoderLoader
from gpu_workers.models.registry import describe
from gpu_workers.weights.checkpoint import Checkpoint
from tokenline.protocol.messages import RankStatus
from tokenline.runtime.fingerprints import tokenizer_fingerprint, weights_fingerprint
from tokenline.runtime.grammars import Grammars
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.settings import Settings

logger = logging.getLogger(__name__)


def load_model(files: ModelFiles, settings: Settings, rank_info: RankInfo | None = None) -> ModelRunner:
    rank_info = rank_info or RankInfo()
    tp_group = TensorParallelGroup(rank_info.rank, settings.tensor_parallel)
    try:
        weights = _join_group_and_load(files, settings, rank_info, tp_group)
        return _make_runner(files, settings, weights, tp_group)
    except torch.OutOfMemoryError as error:
        raise out_of_gpu_memory() from error


def load_weights(
    architecture: Architecture,
    checkpoint: Checkpoint,
    backend: Backend,
    tp_group: TensorParallelGroup,
    on_layer_loaded: Callable[[int, int], None] | None = None,
) -> LoadedWeights:
    decoder = DecoderLoader(architecture, checkpoint, backend, tp_group.rank, tp_group.size).load(
        on_layer_loaded
    )
    forward, cache_spec = decoder.forward, decoder.kv_cache_spec
    sizes = backend.cache_bytes(cache_spec)
    return LoadedWeights(
        backend=backend.name,
        deterministic=backend.deterministic,
        dtype=backend.dtype,
        step_budget=backend.step_budget,
        weight_bytes=backend.weight_bytes,
        block_bytes=sizes.block,
        vocab_size=architecture.vocab_size,
        max_model_len=architecture.max_model_len,
        multiply_adds_per_token=architecture.num_active_parameters // tp_group.size,
        make_executor=lambda limits: backend.make_executor(forward, cache_spec, limits, tp_group),
        warm_up=lambda limits: backend.warm_up(forward, cache_spec, limits, tp_group),
        device=backend.device,
        sliding_window=cache_spec.sliding_window,
        window_block_bytes=sizes.window_block,
        is_recurrent=bool(cache_spec.state_shapes),
        state_slot_bytes=sizes.state_slot,
        uses_long_rope_factors=architecture.uses_long_rope_factors,
    )


def _join_group_and_load(
    files: ModelFiles, settings: Settings, rank_info: RankInfo, tp_group: TensorParallelGroup
) -> LoadedWeights:
    def join_group() -> None:
        if tp_group.size > 1:
            tp_group.join(rank_info.address, rank_info.listener, startup_timeout=settings.unavailable_timeout)

    def check_fit(model_bytes: int, device: torch.device = CPU) -> None:
        ranks_on_device = rank_info.local_ranks if device == CPU else 1
        check_weights_fit(model_bytes * ranks_on_device // tp_group.size, device, settings)

    # The others wait here until rank 0 has checked the model, so that a problem is reported once.
    if tp_group.rank > 0:
        join_group()
    try:
        architecture = describe(files.config)
    except NeedsFallback as reason:
        # Importing Transformers takes seconds, so only this path does.
        from gpu_workers.backends.fallback.loader import load_fallback

        return load_fallback(files, settings, str(reason), check_fit)
    # Tables by position are made only this long, and LongRoPE picks its factors by it.
    max_model_len = min(architecture.max_model_len, settings.max_total_tokens or architecture.max_model_len)
    architecture = replace(architecture, max_model_len=max_model_len)
    backend = select_backend(settings, architecture, rank_info.gpu)
    check_fit(architecture.num_parameters * backend.dtype.itemsize, backend.device)
    log_progress = None
    if tp_group.rank == 0:
        join_group()
        log_progress = _progress_logger(files.name)
    checkpoint = Checkpoint(files.weights(), architecture.renames)
    return load_weights(architecture, checkpoint, backend, tp_group, log_progress)


def _make_runner(
    files: ModelFiles, settings: Settings, weights: LoadedWeights, tp_group: TensorParallelGroup
) -> ModelRunner:
    dtype_name = str(weights.dtype).removeprefix("torch.")
    fingerprint = f"{weights_fingerprint(files.weights())}-{dtype_name}"
    if weights.uses_long_rope_factors:
        fingerprint += "-longrope"
    # This also waits until every rank has loaded, so that free memory means something.
    tp_group.require_same(model=f"{tokenizer_fingerprint(files)}-{fingerprint}", backend=weights.backend)
    weights = replace(weights, deterministic=all(tp_group.all_gather_json(weights.deterministic)))
    scheduler_config = choose_scheduler_config(weights, settings, tp_group)
    executor = weights.make_executor(batch_limits(weights, scheduler_config))
    this_rank = RankStatus(
        rank=tp_group.rank,
        pid=os.getpid(),
        host=socket.gethostname(),
        weight_bytes=weights.weight_bytes,
        kv_bytes=cache_bytes(weights, scheduler_config),
    )
    ranks = tuple(RankStatus(**fields) for fields in tp_group.all_gather_json(vars(this_rank)))
    grammars = Grammars(files, weights.vocab_size)
    return ModelRunner(weights, executor, scheduler_config, tp_group, ranks, fingerprint, grammars)


def _progress_logger(model_name: str) -> Callable[[int, int], None]:
    logger.info("Loading %s", model_name)
    logged_at = time.monotonic()

    def log(loaded: int, total: int) -> None:
        nonlocal logged_at
        if time.monotonic() - logged_at > 1:
            logged_at = time.monotonic()
            logger.info("Loaded %d of %d layers", loaded, total)

    return log
