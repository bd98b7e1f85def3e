"""Rank 0's loop: takes the broker's messages, steps the engine, and sends tokens on. It needs no torch."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NoReturn, Protocol

from gpu_workers.kv_cache.spec import BLOCK_SIZE
from gpu_workers.worker import Worker
from tokenline.protocol.messages import AdapterChecked, Message, RankStatus, StageStatus, WorkerStatus
from tokenline.protocol.models import Adapter, ModelSource
from tokenline.runtime.broker_link import BrokerLink
from tokenline.runtime.fingerprints import release_fingerprint
from tokenline.runtime.model_options import options_of
from tokenline.runtime.stage import Stage


@dataclass(frozen=True)
class ModelInfo:
    """What a worker's heartbeats say of its model."""

    backend: str
    numerics: str
    deterministic: bool
    ranks: tuple[RankStatus, ...]
    tokenizer_fingerprint: str
    weights_fingerprint: str
    format_1_fingerprint: str
    platform_fingerprint: str = ""
    release_fingerprint: str = field(default_factory=release_fingerprint)
    is_stored: bool = False
    kv_cache_id: str = ""
    kv_cache_outlives_worker: bool = False
    estimated_prefill_rate: int = 0
    self_check_failure: str = ""


class AdapterChecker(Protocol):
    """What the loop needs of lora/service.py, which imports torch."""

    static_adapters: dict[str, Adapter]

    @property
    def is_busy(self) -> bool: ...

    def receive(self, message: Message) -> None: ...

    def poll(self, ids_in_use: Iterable[str]) -> list[AdapterChecked]: ...

    def wait(self) -> None: ...


def run_worker_loop(
    stage: Stage,
    worker: Worker,
    model: ModelInfo,
    on_idle: Callable[[], object],
    adapters: AdapterChecker | None = None,
) -> NoReturn:
    source = None if stage.launch.model else ModelSource(stage.settings.model, options_of(stage.settings))
    link = BrokerLink(
        stage,
        status=lambda: _status(stage, worker, model, source, adapters.static_adapters if adapters else {}),
        held=lambda: worker.detokenizers,
        set_aside=lambda: worker.engine.waiting_for_adapters,
        progress=lambda: worker.progress,
    )
    while True:
        is_idle = worker.is_blocked or not worker.has_work
        if is_idle and adapters and adapters.is_busy:
            # The socket would not wake it when a check ends.
            adapters.wait()
            is_idle = False
        for message in link.receive(wait=is_idle):
            worker.receive(message)
            if adapters:
                adapters.receive(message)
        for answer in adapters.poll(worker.engine.loaded_adapters) if adapters else ():
            link.send(answer)
        steps_before = worker.steps
        if worker.has_work:
            worker.step()
        if worker.steps == steps_before:
            on_idle()
        for identity, message in worker.outbox:
            link.send(message, identity)
        worker.outbox.clear()


def _status(
    stage: Stage,
    worker: Worker,
    model: ModelInfo,
    model_source: ModelSource | None,
    static_adapters: dict[str, Adapter],
) -> StageStatus:
    scheduler = worker.engine.scheduler
    details = WorkerStatus(
        backend=model.backend,
        numerics=model.numerics,
        deterministic=model.deterministic,
        ranks=model.ranks,
        max_sequence_tokens=scheduler.config.max_sequence_tokens,
        max_batch_size=scheduler.config.max_num_seqs,
        kv_tokens=scheduler.config.num_blocks * BLOCK_SIZE,
        kv_tokens_used=scheduler.block_pool.num_used_tokens,
        running=scheduler.num_running,
        waiting=scheduler.num_waiting,
        steps=worker.steps,
        platform_fingerprint=model.platform_fingerprint,
        release_fingerprint=model.release_fingerprint,
        kv_cache_id=model.kv_cache_id,
        kv_cache_outlives_worker=model.kv_cache_outlives_worker,
        estimated_prefill_rate=model.estimated_prefill_rate,
        self_check_failure=model.self_check_failure,
        launch_id=stage.launch.id,
        is_stored=model.is_stored,
        source=model_source,
        adapters=static_adapters,
        loaded_adapters=tuple(worker.engine.loaded_adapters),
        **vars(scheduler.stats),
    )
    return stage.status(
        tokenizer_fingerprint=model.tokenizer_fingerprint,
        weights_fingerprint=model.weights_fingerprint,
        model=stage.settings.model_source,
        model_names=stage.settings.model_names,
        format_1_fingerprint=model.format_1_fingerprint,
        worker=details,
    )
