"""A worker's process: loads the model, then leads its group or follows rank 0."""

import logging
import os
from typing import NoReturn

from gpu_workers.block_pool import BLOCK_TOKENS
from gpu_workers.group.collectives import GroupBroken
from gpu_workers.group.launch import Place
from gpu_workers.loading import LoadedModel, load_model
from gpu_workers.sizing import size_text
from gpu_workers.worker import Worker
from tokenline.link import Link
from tokenline.messages import StageStatus, WorkerStatus
from tokenline.model_files import ModelFiles
from tokenline.stage import Stage

logger = logging.getLogger(__name__)


def serve(stage: Stage, place: Place) -> NoReturn:
    files = ModelFiles(stage.settings.model, stage.settings.trust_remote_code)
    try:
        model = load_model(files, stage.settings, place)
        if place.rank == 0:
            lead(stage, model, files.tokenizer_fingerprint())
        while True:
            stage.progress()
            model.forward(None)
    except GroupBroken as error:
        logger.error("Rank %d is leaving its group: %s", place.rank, error)
        os._exit(1)


def lead(stage: Stage, model: LoadedModel, tokenizer_fingerprint: str) -> NoReturn:
    worker = Worker(model.engine())
    weights, limits, scheduler = model.weights, model.limits, worker.engine.scheduler
    for rank in model.ranks:
        sizes = size_text(rank.weight_bytes), size_text(rank.kv_bytes), limits.blocks * BLOCK_TOKENS
        logger.info(
            "Rank %d on %s: %s of weights, up to %s of cache (%d tokens)", rank.rank, weights.backend, *sizes
        )
    if weights.backend == "reference":
        logger.warning("On the reference back end promise 2 is off: a reply can change with its batch.")

    def status() -> StageStatus:
        details = WorkerStatus(
            backend=weights.backend,
            deterministic=weights.deterministic,
            ranks=model.ranks,
            max_sequence_tokens=limits.longest_sequence,
            max_batch_size=limits.sequences,
            kv_tokens=limits.blocks * BLOCK_TOKENS,
            kv_tokens_used=scheduler.pool.used * BLOCK_TOKENS,
            running=len(scheduler.running),
            waiting=scheduler.waiting,
            steps=worker.steps,
            preemptions=scheduler.preemptions,
            admitted_tokens=scheduler.admitted_tokens,
            cached_tokens=scheduler.cached_tokens,
            guessed_tokens=scheduler.guessed_tokens,
            right_guesses=scheduler.right_guesses,
        )
        return stage.status(
            tokenizer_fingerprint=tokenizer_fingerprint, weights_fingerprint=model.fingerprint, worker=details
        )

    link = Link(stage, status, lambda: worker.detokenizers)
    while True:
        for message in link.receive(wait=not worker.detokenizers):
            worker.receive(message)
        if worker.detokenizers:
            worker.step()
        else:
            model.forward(None)
        for identity, message in worker.outbox:
            link.send(message, identity)
        worker.outbox.clear()
