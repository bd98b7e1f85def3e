"""Builds a model runner from a model's files: checks the model, loads it and sizes its cache."""

import logging
import os
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path

import torch

from gpu_workers.backends.cpu.paths import numerics_of
from gpu_workers.backends.interface import CPU, Backend, LoadedWeights
from gpu_workers.backends.selection import select_backend
from gpu_workers.distributed.group import TensorParallelGroup
from gpu_workers.distributed.launch import RankInfo
from gpu_workers.limits import batch_limits, cache_bytes, choose_scheduler_config
from gpu_workers.memory import check_weights_fit, out_of_gpu_memory, release_freed_memory
from gpu_workers.model_runner import ModelRunner
from gpu_workers.models.architecture import Architecture
from gpu_workers.models.checkpoint_formats import is_quantized, open_checkpoint, resolve_quantize
from gpu_workers.models.config import NeedsFallback
from gpu_workers.models.decoder_loader import DecoderLoader
from gpu_workers.models.registry import describe
from gpu_workers.platform_fingerprint import platform_fingerprint
from gpu_workers.weights.quantization import bytes_per_weight
from gpu_workers.weights.reader import WeightReader
from tokenline.errors import StartupError
from tokenline.protocol.messages import RankStatus
from tokenline.runtime.file_digests import FileVersion
from tokenline.runtime.fingerprints import format_1_fingerprint, tokenizer_fingerprint, weights_fingerprint
from tokenline.runtime.grammars import Grammars
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.settings import Settings

logger = logging.getLogger(__name__)

# How often ranks tell each other whether they are still hashing.
_HASHING_REPORT_SECONDS = 0.25


def load_model(files: ModelFiles, settings: Settings, rank_info: RankInfo | None = None) -> ModelRunner:
    rank_info = rank_info or RankInfo()
    tp_group = TensorParallelGroup(rank_info.rank, settings.tensor_parallel)
    versions: dict[Path, FileVersion] = {}

    def note_versions() -> None:
        versions.update({path: FileVersion.of(path) for path in files.weights()})

    try:
        weights = _join_group_and_load(files, settings, rank_info, tp_group, note_versions)
        release_freed_memory()
        fingerprint = _fingerprint_weights(files.weights(), versions, weights, tp_group)
        return _make_runner(files, settings, weights, tp_group, fingerprint)
    except torch.OutOfMemoryError as error:
        raise out_of_gpu_memory() from error


def load_weights(
    architecture: Architecture,
    checkpoint: WeightReader,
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
    files: ModelFiles,
    settings: Settings,
    rank_info: RankInfo,
    tp_group: TensorParallelGroup,
    before_reading: Callable[[], None],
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
    settings = resolve_quantize(files, settings)
    try:
        architecture = describe(files.config)
    except NeedsFallback as reason:
        if files.is_gguf:
            raise StartupError(
                f"{reason} That is made from {files.name}, and a GGUF file runs only on those kernels."
            ) from None
        # Importing Transformers takes seconds, so only this path does.
        from gpu_workers.backends.fallback.loader import load_fallback

        def check_fit_before_reading(model_bytes: int) -> None:
            check_fit(model_bytes)
            before_reading()

        return load_fallback(files, settings, str(reason), check_fit_before_reading)
    # Tables by position are made only this long, and LongRoPE picks its factors by it.
    max_model_len = min(architecture.max_model_len, settings.max_total_tokens or architecture.max_model_len)
    architecture = replace(architecture, max_model_len=max_model_len)
    has_quantized_files = is_quantized(files)
    backend = select_backend(settings, architecture, rank_info.gpu, has_quantized_files)
    # Only their files tell how large they are. The reference back end dequantizes them.
    stays_packed = has_quantized_files and backend.name != "reference"
    if not stays_packed:
        check_fit(int(architecture.num_parameters * bytes_per_weight(backend.dtype)), backend.device)
    log_progress = None
    if tp_group.rank == 0:
        join_group()
        log_progress = _progress_logger(files.name)
    before_reading()
    if stays_packed:
        check_fit(sum(path.stat().st_size for path in files.weights()))
    checkpoint = open_checkpoint(files, architecture)
    return load_weights(architecture, checkpoint, backend, tp_group, log_progress)


def _fingerprint_weights(
    paths: list[Path],
    versions: dict[Path, FileVersion],
    weights: LoadedWeights,
    tp_group: TensorParallelGroup,
) -> str:
    """`versions` are from before the load. It waits for every rank, so that free memory means something."""
    with ThreadPoolExecutor(1) as pool:
        hashing = pool.submit(weights_fingerprint, paths)
        # One rank may have its digests cached while another reads for longer than a collective may wait.
        while not all(tp_group.all_gather_json(hashing.done())):
            wait([hashing], _HASHING_REPORT_SECONDS)
    fingerprint = hashing.result()
    for path, version in versions.items():
        # Not `changed`, which a new link or owner moves too.
        if FileVersion.of(path)._replace(changed=version.changed) != version:
            # Not a StartupError, since a restart does help.
            raise RuntimeError(f"{path} changed while it was being loaded.")
    if not weights.dtype.is_floating_point:
        fingerprint += f"-{_dtype_name(weights)}"
    if weights.uses_long_rope_factors:
        fingerprint += "-longrope"
    return fingerprint


def _dtype_name(weights: LoadedWeights) -> str:
    return str(weights.dtype).removeprefix("torch.")


def _numerics(weights: LoadedWeights) -> str:
    """Names what decides the bits and is not in the fingerprint: mostly the back end."""
    if weights.backend.startswith("cpu-"):
        return numerics_of(weights.backend.removeprefix("cpu-"))
    if weights.backend == "transformers" or weights.dtype == torch.float16:
        return f"{weights.backend}-{_dtype_name(weights)}"
    if weights.backend == "reference" and weights.device != CPU:
        return f"reference-{weights.device.type}"
    return weights.backend


def _make_runner(
    files: ModelFiles,
    settings: Settings,
    weights: LoadedWeights,
    tp_group: TensorParallelGroup,
    fingerprint: str,
) -> ModelRunner:
    numerics = _numerics(weights)
    model = f"{tokenizer_fingerprint(files)}-{fingerprint}"
    tp_group.require_same(model=model, numerics=numerics)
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
    return ModelRunner(
        weights=weights,
        executor=executor,
        scheduler_config=scheduler_config,
        tp_group=tp_group,
        ranks=ranks,
        fingerprint=fingerprint,
        format_1_fingerprint=format_1_fingerprint(files, _dtype_name(weights)),
        numerics=numerics,
        platform_fingerprint=platform_fingerprint(weights, tp_group),
        grammars=Grammars(files, weights.vocab_size),
    )


def _progress_logger(model_name: str) -> Callable[[int, int], None]:
    logger.info("Loading %s", model_name)
    logged_at = time.monotonic()

    def log(loaded: int, total: int) -> None:
        nonlocal logged_at
        if time.monotonic() - logged_at > 1:
            logged_at = time.monotonic()
            logger.info("Loaded %d of %d layers", loaded, total)

    return log
