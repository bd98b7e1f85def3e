"""Builds a model runner from a model's files: checks the model, loads it and sizes its cache."""

import logging
import os
import socket
import time
from collections.abc import Callable
from dataclasses import replace
from typing import cast

import torch

from gpu_workers.backends.cpu.backend import CpuBackend, CpuExecutor
from gpu_workers.backends.interface import CPU, Backend, LoadedWeights, LoraExecutor
from gpu_workers.backends.selection import select_backend
from gpu_workers.checkpoint_version import CheckpointVersion
from gpu_workers.distributed.group import TensorParallelGroup
from gpu_workers.distributed.launch import RankInfo
from gpu_workers.kv_adoption import CacheAdoption, private_cache
from gpu_workers.kv_cache.sizing import FileBackedMemory
from gpu_workers.limits import batch_limits, cache_bytes, choose_scheduler_config
from gpu_workers.lora.library import AdapterLibrary
from gpu_workers.lora.loader import ThreadedAdapterLoader
from gpu_workers.lora.store import AdapterStore
from gpu_workers.memory import check_weights_fit, out_of_gpu_memory, release_freed_memory
from gpu_workers.model_runner import ModelRunner
from gpu_workers.models.architecture import Architecture
from gpu_workers.models.checkpoint_formats import is_quantized, open_checkpoint, resolve_quantize
from gpu_workers.models.config import NeedsFallback
from gpu_workers.models.decoder import Decoder
from gpu_workers.models.decoder_loader import DecoderLoader
from gpu_workers.platform_fingerprint import platform_fingerprint
from gpu_workers.stored_weights import describe_within_context, load_through_store, rounding_of, store_key
from gpu_workers.weights.quantization import bytes_per_weight
from gpu_workers.weights.reader import WeightReader
from gpu_workers.weights.store import WeightStore
from tokenline.errors import StartupError
from tokenline.protocol.messages import RankStatus
from tokenline.protocol.models import Launch
from tokenline.runtime.fingerprints import (
    fingerprint_of,
    format_1_fingerprint,
    release_fingerprint,
    tokenizer_fingerprint,
)
from tokenline.runtime.grammars import Grammars
from tokenline.runtime.kv_folders import KVFolders
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.model_snapshots import ModelSnapshot
from tokenline.runtime.settings import Settings

logger = logging.getLogger(__name__)


def load_model(
    files: ModelFiles,
    settings: Settings,
    rank_info: RankInfo | None = None,
    weight_store: WeightStore | None = None,
    kv_folders: KVFolders | None = None,
    launch: Launch | None = None,
) -> ModelRunner:
    """Without a store and folders, the weights and the cache are in private memory."""
    rank_info, launch = rank_info or RankInfo(), launch or Launch("")
    tp_group = TensorParallelGroup(rank_info.rank, settings.tensor_parallel)
    checkpoint = CheckpointVersion(files, tp_group, launch.fingerprint)
    if kv_folders:
        # Before the weights are checked against the free memory.
        kv_folders.remove_abandoned()
    try:
        weights = _join_group_and_load(
            files, settings, rank_info, tp_group, checkpoint, weight_store, launch.other_weight_bytes
        )
        release_freed_memory()
        fingerprint = checkpoint.fingerprint() + _fingerprint_suffix(weights)
        checkpoint.require_unchanged()
        # Free memory means something only once every rank has loaded.
        mapped_bytes_by_rank = tp_group.all_gather_json(weights.mapped_bytes)
        is_on_one_host = rank_info.local_ranks == tp_group.size
        mapped_bytes = sum(mapped_bytes_by_rank) if is_on_one_host else weights.mapped_bytes
        in_files = FileBackedMemory(
            mapped_bytes + launch.other_weight_bytes, other_cache_bytes=launch.other_cache_bytes
        )
        return _make_runner(files, settings, weights, tp_group, fingerprint, in_files, kv_folders)
    except torch.OutOfMemoryError as error:
        raise out_of_gpu_memory() from error


def load_weights(
    architecture: Architecture,
    checkpoint: WeightReader,
    backend: Backend,
    tp_group: TensorParallelGroup,
    on_layer_loaded: Callable[[int, int], None] | None = None,
) -> LoadedWeights:
    loader = DecoderLoader(architecture, checkpoint, backend, tp_group.rank, tp_group.size)
    return _describe_weights(architecture, loader.load(on_layer_loaded), backend, tp_group)


def _describe_weights(
    architecture: Architecture, decoder: Decoder, backend: Backend, tp_group: TensorParallelGroup
) -> LoadedWeights:
    forward, cache_spec = decoder.forward, decoder.kv_cache_spec
    sizes = backend.cache_bytes(cache_spec)
    return LoadedWeights(
        backend=backend.name,
        numerics=backend.numerics,
        self_check_failure=backend.self_check_failure,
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
        lora_targets=decoder.lora_targets,
    )


def _join_group_and_load(
    files: ModelFiles,
    settings: Settings,
    rank_info: RankInfo,
    tp_group: TensorParallelGroup,
    version: CheckpointVersion,
    store: WeightStore | None,
    mapped_by_others: int,
) -> LoadedWeights:
    def join_group() -> None:
        if tp_group.size > 1:
            tp_group.join(rank_info.address, rank_info.listener, startup_timeout=settings.unavailable_timeout)

    def check_fit(model_bytes: int, device: torch.device = CPU) -> None:
        ranks_on_device = rank_info.local_ranks if device == CPU else 1
        check_weights_fit(model_bytes * ranks_on_device // tp_group.size, device, settings, mapped_by_others)

    # The others wait here until rank 0 has checked the model, so that a problem is reported once.
    if tp_group.rank > 0:
        join_group()
    is_snapshot = isinstance(files, ModelSnapshot)
    if is_snapshot:
        settings = replace(settings, device="cpu", dtype="bfloat16", quantize=rounding_of(settings))
    else:
        settings = resolve_quantize(files, settings)
    try:
        architecture = describe_within_context(files, settings)
    except NeedsFallback as reason:
        if files.is_gguf:
            raise StartupError(
                f"{reason} That is made from {files.name}, and a GGUF file runs only on those kernels."
            ) from None
        # Importing Transformers takes seconds, so only this path does.
        from gpu_workers.backends.fallback.loader import load_fallback

        def check_fit_before_reading(model_bytes: int) -> None:
            check_fit(model_bytes)
            version.note()

        return load_fallback(files, settings, str(reason), check_fit_before_reading)
    has_quantized_files = is_quantized(files)
    backend = select_backend(settings, architecture, rank_info.gpu, has_quantized_files)
    # Only their files tell how large they are. The reference back end dequantizes them.
    stays_packed = has_quantized_files and backend.name != "reference"
    if not (stays_packed or is_snapshot):
        check_fit(int(architecture.num_parameters * bytes_per_weight(backend.dtype)), backend.device)
    if tp_group.rank == 0:
        join_group()
    version.note()
    if stays_packed:
        check_fit(sum(path.stat().st_size for path in files.weights()), backend.device)

    def log_progress() -> Callable[[int, int], None] | None:
        return _progress_logger(files.name) if tp_group.rank == 0 else None

    # Every rank hashes at the same point, since that takes collectives.
    if not all(tp_group.all_gather_json(store is not None and isinstance(backend, CpuBackend))):
        return load_weights(
            architecture, open_checkpoint(files, architecture), backend, tp_group, log_progress()
        )

    def pack() -> Decoder:
        if is_snapshot:
            # Not a StartupError: the next start finds no entry, and tries the source.
            raise RuntimeError("The version's entry in the weight store was damaged or removed.")
        checkpoint = open_checkpoint(files, architecture)
        decoder = DecoderLoader(architecture, checkpoint, backend, tp_group.rank, tp_group.size).load(
            log_progress()
        )
        # Or the store would have other weights under this key.
        version.require_unchanged()
        return decoder

    assert store and isinstance(backend, CpuBackend)
    key = store_key(files, version.fingerprint(), architecture, settings, tp_group.rank)
    with tp_group.waiting_for_slowest_rank():
        decoder, mapped_bytes = load_through_store(store, key, backend, pack)
    if is_snapshot:
        check_fit(mapped_bytes * tp_group.size)
    return replace(_describe_weights(architecture, decoder, backend, tp_group), mapped_bytes=mapped_bytes)


def _fingerprint_suffix(weights: LoadedWeights) -> str:
    """Each setting that makes another model of the same files."""
    suffix = "" if weights.dtype.is_floating_point else f"-{_dtype_name(weights)}"
    return f"{suffix}-longrope" if weights.uses_long_rope_factors else suffix


def _dtype_name(weights: LoadedWeights) -> str:
    return str(weights.dtype).removeprefix("torch.")


def _make_runner(
    files: ModelFiles,
    settings: Settings,
    weights: LoadedWeights,
    tp_group: TensorParallelGroup,
    fingerprint: str,
    in_files: FileBackedMemory,
    kv_folders: KVFolders | None,
) -> ModelRunner:
    numerics = weights.numerics
    model = f"{tokenizer_fingerprint(files)}-{fingerprint}"
    tp_group.require_same(model=model, numerics=numerics)
    weights = replace(
        weights,
        deterministic=all(tp_group.all_gather_json(weights.deterministic)),
        self_check_failure=max(tp_group.all_gather_json(weights.self_check_failure)),
    )
    adoption = None
    can_keep_cache = kv_folders is not None and weights.backend.startswith("cpu-")
    if all(tp_group.all_gather_json(can_keep_cache)) and kv_folders:
        of_blocks = fingerprint_of([model, numerics, release_fingerprint(), tp_group.size])
        adoption = CacheAdoption(kv_folders, of_blocks, tp_group)
        in_files = in_files._replace(
            inherited_bytes=adoption.inherited_bytes,
            inherited_resident_bytes=adoption.inherited_resident_bytes,
        )
    scheduler_config = choose_scheduler_config(weights, settings, tp_group, in_files)
    executor = weights.make_executor(batch_limits(weights, scheduler_config))
    kv_bytes, kept_cache = cache_bytes(weights, scheduler_config), private_cache()
    if adoption and isinstance(executor, CpuExecutor):
        kept_cache = adoption.adopt(executor.cache, kv_bytes, settings.threads_per_rank)
    this_rank = RankStatus(
        rank=tp_group.rank,
        pid=os.getpid(),
        host=socket.gethostname(),
        weight_bytes=weights.weight_bytes,
        kv_bytes=kv_bytes,
    )
    is_stored = all(tp_group.all_gather_json(weights.mapped_bytes > 0))
    ranks = tuple(RankStatus(**fields) for fields in tp_group.all_gather_json(vars(this_rank)))
    library = AdapterLibrary(
        AdapterStore.of(settings), weights.backend, weights.lora_targets, settings.max_lora_rank
    )
    return ModelRunner(
        weights=weights,
        executor=executor,
        scheduler_config=scheduler_config,
        tp_group=tp_group,
        ranks=ranks,
        fingerprint=fingerprint,
        format_1_fingerprint=format_1_fingerprint(files, _dtype_name(weights)) if files.weights() else "",
        numerics=numerics,
        platform_fingerprint=platform_fingerprint(weights, tp_group),
        grammars=Grammars(files, weights.vocab_size),
        kept_cache=kept_cache,
        # The library refuses every adapter before another kind of executor is asked.
        adapter_loader=ThreadedAdapterLoader(library, cast(LoraExecutor, executor), tp_group),
        is_stored=is_stored,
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
