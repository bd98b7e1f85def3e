"""A loaded model with its KV cache. It runs each batch on every rank of its group, and samples on rank 0."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from gpu_workers.backends.interface import AsyncExecutor, Executor, LoadedWeights
from gpu_workers.batch import Batch
from gpu_workers.distributed.group import TensorParallelGroup, detecting_lost_ranks
from gpu_workers.engine.engine import Engine
from gpu_workers.engine.scheduler import SchedulerConfig
from gpu_workers.kv_adoption import KeptCache
from gpu_workers.lora.loader import ThreadedAdapterLoader
from gpu_workers.sampling.interface import SamplerInput, SamplerOutput
from tokenline.protocol.messages import RankStatus
from tokenline.runtime.grammars import Grammars

_PING = b""


@dataclass(frozen=True)
class ModelRunner:
    weights: LoadedWeights
    executor: Executor
    scheduler_config: SchedulerConfig
    tp_group: TensorParallelGroup
    ranks: tuple[RankStatus, ...]
    fingerprint: str
    format_1_fingerprint: str
    numerics: str
    platform_fingerprint: str
    grammars: Grammars
    kept_cache: KeptCache
    adapter_loader: ThreadedAdapterLoader
    # Whether the weight store has the weights of every rank.
    is_stored: bool

    def make_engine(self) -> Engine:
        """Engines of one runner share its cache, so use one at a time."""
        return Engine(
            self.scheduler_config,
            self.execute_model,
            self.grammars.matcher,
            self.adapter_loader,
            self.async_model,
        )

    @property
    def async_model(self) -> "ModelRunner | None":
        """Itself, if steps can be planned while its device runs."""
        return self if isinstance(self.executor, AsyncExecutor) else None

    def execute_model(self, batch: Batch, sampler_inputs: list[SamplerInput]) -> list[SamplerOutput]:
        self.forward(batch)
        return self.executor.sample(sampler_inputs)

    def launch_sampling(self, inputs: list[SamplerInput]) -> Callable[[], list[SamplerOutput]]:
        return cast(AsyncExecutor, self.executor).launch_sampling(inputs)

    def forward(self, batch: Batch) -> None:
        if self.tp_group.size == 1:
            self.executor.forward(batch)
            return
        self.tp_group.broadcast(batch.to_bytes())
        with detecting_lost_ranks():
            self.executor.forward(batch)

    def ping_ranks(self) -> None:
        """Has each rank turn its loop while the group is idle, so that a stuck one is found."""
        if self.tp_group.size > 1:
            self.tp_group.broadcast(_PING)

    def follow_rank_zero(self) -> bool:
        """On the other ranks: waits for a batch or an adapter, and takes it. False if a ping came."""
        payload = self.tp_group.broadcast()
        if payload == _PING:
            return False
        if self.adapter_loader.follow(payload):
            return True
        with detecting_lost_ranks():
            self.executor.forward(Batch.from_bytes(payload))
        return True
