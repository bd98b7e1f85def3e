"""A worker's process: loads the model, then alternates between the socket and the engine."""

import gc
import logging
from typing import NoReturn

from gpu_workers.block_pool import BLOCK_TOKENS
from gpu_workers.loading import load_model, size_text
from gpu_workers.worker import Worker
from tokenline.link import Link
from tokenline.messages import RankStatus, StageStatus, WorkerStatus
from tokenline.model_files import ModelFiles
from tokenline.stage import Stage

logger = logging.getLogger(__name__)


def serve(stage: Stage) -> NoReturn:
    files = ModelFiles(stage.settings.model)
    model = load_model(files, stage.settings)
    worker = Worker(model.engine())
    backend, limits, scheduler = model.backend, model.limits, worker.engine.scheduler
    own, tokenizer_fingerprint = stage.status(), files.tokenizer_fingerprint()
    ranks = (RankStatus(0, own.pid, own.host, backend.weight_bytes, model.kv_bytes),)
    for rank in ranks:
        sizes = size_text(rank.weight_bytes), size_text(rank.kv_bytes), limits.blocks * BLOCK_TOKENS
        logger.info(
            "Rank %d on %s: %s of weights, up to %s of cache (%d tokens)", rank.rank, backend.name, *sizes
        )
    if not backend.deterministic:
        logger.warning("On the %s back end, a reply can change with what shares its batch.", backend.name)

    def status() -> StageStatus:
        details = WorkerStatus(
            backend=backend.name,
            deterministic=backend.deterministic,
            ranks=ranks,
            max_sequence_tokens=limits.longest_sequence,
            max_batch_size=limits.sequences,
            kv_tokens=limits.blocks * BLOCK_TOKENS,
            kv_tokens_used=scheduler.pool.used * BLOCK_TOKENS,
            running=len(scheduler.running),
            waiting=scheduler.waiting,
            steps=worker.steps,
            preemptions=scheduler.preemptions,
            cached_tokens=scheduler.cached_tokens,
        )
        return stage.status(
            tokenizer_fingerprint=tokenizer_fingerprint, weights_fingerprint=model.fingerprint, worker=details
        )

    # A full collection would otherwise walk all of torch's objects in the middle of a stream.
    gc.freeze()
    link = Link(stage, status, lambda: worker.detokenizers)
    while True:
        for message in link.receive(wait=not worker.detokenizers):
            worker.receive(message)
        if worker.detokenizers:
            worker.step()
        for identity, message in worker.outbox:
            link.send(message, identity)
        worker.outbox.clear()
