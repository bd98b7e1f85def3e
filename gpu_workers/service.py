"""One rank's process: loads the model, then serves as rank 0 or runs the batches that rank 0 sends."""

import logging
from dataclasses import replace
from typing import NoReturn

from gpu_workers.distributed.group import GroupBroken
from gpu_workers.distributed.launch import RankInfo, hand_over_ranks
from gpu_workers.distributed.monitor import GroupMonitor, leave_group
from gpu_workers.engine.grammar_warm_up import warm_up_grammars
from gpu_workers.kv_cache.spec import BLOCK_SIZE
from gpu_workers.loading import load_model
from gpu_workers.lora.service import AdapterService
from gpu_workers.memory import format_size
from gpu_workers.model_runner import ModelRunner
from gpu_workers.pinned_version import files_for_version
from gpu_workers.spare import preload
from gpu_workers.trial import try_out
from gpu_workers.weights.store import WeightStore
from gpu_workers.worker import Worker
from gpu_workers.worker_loop import ModelInfo, run_worker_loop
from tokenline.runtime.fingerprints import tokenizer_fingerprint
from tokenline.runtime.kv_folders import KVFolders
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.model_snapshots import save_snapshot
from tokenline.runtime.stage import Stage

logger = logging.getLogger(__name__)


def serve(stage: Stage, rank_info: RankInfo) -> NoReturn:
    preloaded = None
    if stage.flags.spare:
        preloaded = preload(stage.settings, rank_info.rank)
        rank_info = hand_over_ranks(rank_info, stage.wait_as_spare())
    weight_store = WeightStore(stage.settings) if stage.settings.weight_store else None
    if stage.launch.fingerprint:
        files = files_for_version(stage.settings, stage.launch.fingerprint, weight_store)
    elif preloaded and preloaded.settings == stage.settings and preloaded.files.is_hub_snapshot:
        files = preloaded.files
    else:
        files = ModelFiles.of(stage.settings)
    fingerprint = tokenizer_fingerprint(files)
    kv_folders = None
    if stage.settings.keep_kv_cache:
        kv_folders = KVFolders(stage.settings)
        stage.clean_up = kv_folders.remove_claimed
    try:
        runner = load_model(files, stage.settings, rank_info, weight_store, kv_folders, stage.launch)
        _watch_progress(stage, runner, rank_info)
        if rank_info.rank == 0:
            has_snapshot = save_snapshot(files, stage.settings, fingerprint)
            runner = replace(runner, is_stored=runner.is_stored and has_snapshot)
            if preloaded and preloaded.tokenizer_fingerprint == fingerprint:
                runner = replace(runner, grammars=preloaded.grammars)
            else:
                warm_up_grammars(files, runner.grammars.matcher)
            if tokenizer_fingerprint(files) != fingerprint:
                raise RuntimeError(f"{files.name} changed while it was being loaded.")
            serve_as_rank_zero(stage, runner, fingerprint)
        while True:
            # Start-up lasts until rank 0 is first heard from.
            runner.follow_rank_zero()
            stage.report_progress()
    except GroupBroken as error:
        leave_group(rank_info.rank, error)


def _watch_progress(stage: Stage, runner: ModelRunner, rank_info: RankInfo) -> None:
    """Lets the watchdog see inside a step, on this rank and on those that it may be waiting for."""
    executor, tp_group = runner.executor, runner.tp_group
    if tp_group.size == 1:
        stage.count_progress = executor.count_progress
        return
    is_rank_zero = rank_info.rank == 0
    monitor = GroupMonitor(
        tp_group,
        own_progress=lambda: stage.num_progress_reports + executor.count_progress(),
        is_welcomed=lambda: is_rank_zero and stage.is_ready(),
        stall_timeout=stage.settings.stall_timeout,
        # Rank 0 sees the processes that it started. The broker and the supervisor watch rank 0 itself.
        ranks_are_remote=is_rank_zero and rank_info.local_ranks < tp_group.size,
    )
    stage.count_progress = lambda: executor.count_progress() + monitor.progress
    if not is_rank_zero:
        stage.is_ready = lambda: monitor.is_welcomed


def serve_as_rank_zero(stage: Stage, runner: ModelRunner, tokenizer_fingerprint: str) -> NoReturn:
    weights = runner.weights
    adapters = AdapterService(runner.adapter_loader.library, stage.settings, stage.launch.adapter_ids)
    for rank in runner.ranks:
        logger.info(
            "Rank %d on %s: %s of weights, up to %s of cache (%d tokens)",
            rank.rank,
            weights.backend,
            format_size(rank.weight_bytes),
            format_size(rank.kv_bytes),
            runner.scheduler_config.num_blocks * BLOCK_SIZE,
        )
    if weights.backend == "reference":
        logger.warning(
            "Replies are not deterministic on the reference back end: one can change with its batch."
        )
    model = ModelInfo(
        backend=weights.backend,
        numerics=runner.numerics,
        deterministic=weights.deterministic,
        self_check_failure=weights.self_check_failure,
        ranks=runner.ranks,
        tokenizer_fingerprint=tokenizer_fingerprint,
        weights_fingerprint=runner.fingerprint,
        format_1_fingerprint=runner.format_1_fingerprint,
        platform_fingerprint=runner.platform_fingerprint,
        is_stored=runner.is_stored,
        kv_cache_id=runner.kept_cache.id,
        kv_cache_outlives_worker=runner.kept_cache.outlives_worker,
        estimated_prefill_rate=weights.step_budget.tokens_per_second(weights.multiply_adds_per_token),
    )
    engine = runner.make_engine()
    engine.scheduler.adopt(runner.kept_cache.adopted)
    if num_tokens := engine.scheduler.stats.adopted_tokens:
        logger.info("Adopted %d tokens of KV cache from a dead worker", num_tokens)
    if stage.launch.is_trial:
        try_out(
            engine, stage.launch, stage.settings, weights.vocab_size, shares_gpu=weights.device.type == "cuda"
        )
    run_worker_loop(stage, Worker(engine), model, on_idle=runner.ping_ranks, adapters=adapters)
