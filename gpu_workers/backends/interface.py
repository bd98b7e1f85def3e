"""What a back end provides to the model runner. What it provides to layers is in layers/operations.py."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch

from gpu_workers.batch import Batch
from gpu_workers.distributed.group import TensorParallelGroup
from gpu_workers.kv_cache.spec import CacheBytes, KVCacheSpec
from gpu_workers.layers.lora import LoraTargets, LoraWeights
from gpu_workers.layers.operations import WeightPacker
from gpu_workers.sampling.interface import SamplerInput, SamplerOutput

CPU = torch.device("cpu")
# A model's forward pass: from a back end's operations to logits.
Forward = Callable[[Any], Any]


@dataclass(frozen=True)
class BatchLimits:
    """The most that any batch will ask for. The CPU kernels read these fields by name."""

    max_num_tokens: int
    max_num_logits: int
    vocab_size: int
    max_model_len: int
    num_blocks: int
    num_window_blocks: int = 0
    num_state_slots: int = 0


@dataclass(frozen=True)
class StepBudget:
    """How much work suits one step on this hardware."""

    # The longest step has this much arithmetic, within these bounds on its tokens.
    multiply_adds: float
    min_tokens: int
    max_tokens: int
    # Prompt tokens that a step can take on without holding its streams up for long.
    max_prefill_tokens: int
    # Up to this many tokens cost little more than one, since reading the weights takes the time.
    max_speculative_batch_tokens: int

    @classmethod
    def for_cpu(
        cls, threads: int, max_speculative_batch_tokens: int = 8, prefill_tokens_per_thread: int = 16
    ) -> "StepBudget":
        """The longest step takes a second or two."""
        return cls(
            multiply_adds=80e9 * threads,
            min_tokens=32,
            max_tokens=512,
            max_prefill_tokens=max(32, min(128, prefill_tokens_per_thread * threads)),
            max_speculative_batch_tokens=max_speculative_batch_tokens,
        )

    def tokens_per_second(self, multiply_adds_per_token: int) -> int:
        """Of prefill on a CPU, roughly."""
        return int(self.multiply_adds / multiply_adds_per_token)

    def tokens_per_step(self, multiply_adds_per_token: int) -> int:
        affordable = int(self.multiply_adds / multiply_adds_per_token)
        return max(self.min_tokens, min(self.max_tokens, affordable))


class Executor(Protocol):
    """A model with its KV cache and buffers, on one rank."""

    def forward(self, batch: Batch) -> None: ...

    def logits(self) -> torch.Tensor:
        """Of the last batch."""

    def sample(self, inputs: list[SamplerInput]) -> list[SamplerOutput]: ...

    def count_progress(self) -> int:
        """Rises at least once for each layer of a step. Another thread calls it, and must not wait."""


class LoraExecutor(Executor, Protocol):
    # By the handles that batches name them with.
    adapters: dict[int, Any]

    def pack_adapter(self, weights: LoraWeights) -> Any:
        """This rank's part of it. Another thread calls this, beside steps."""


@runtime_checkable
class AsyncExecutor(Executor, Protocol):
    """Its `forward` does not wait for the device, and takes pending tokens."""

    def launch_sampling(self, inputs: list[SamplerInput]) -> Callable[[], list[SamplerOutput]]:
        """Returns what waits for the outputs."""


class Backend(WeightPacker, Protocol):
    name: str
    # Names its arithmetic: what decides the bits, and is not in the model's fingerprint.
    numerics: str
    # Why it stands in for the CUDA kernels, or why their replies are not deterministic. Otherwise empty.
    self_check_failure: str
    # Whether a row's bits are independent of everything else in the step.
    deterministic: bool
    step_budget: StepBudget
    # Of all that has been packed.
    weight_bytes: int

    def cache_bytes(self, spec: KVCacheSpec) -> CacheBytes: ...

    def warm_up(
        self, forward: Forward, spec: KVCacheSpec, limits: BatchLimits, tp_group: TensorParallelGroup
    ) -> None:
        """Takes whatever memory steps will need, before the cache is sized from the rest."""

    def make_executor(
        self, forward: Forward, spec: KVCacheSpec, limits: BatchLimits, tp_group: TensorParallelGroup
    ) -> LoraExecutor: ...


@dataclass(frozen=True)
class LoadedWeights:
    """One rank's shard of a model, in memory and waiting for a KV cache."""

    backend: str
    numerics: str
    deterministic: bool
    dtype: torch.dtype
    step_budget: StepBudget
    weight_bytes: int
    block_bytes: int
    vocab_size: int
    max_model_len: int
    multiply_adds_per_token: int
    make_executor: Callable[[BatchLimits], Executor]
    warm_up: Callable[[BatchLimits], None] = lambda limits: None
    device: torch.device = CPU
    # Of layers that keep their keys and values in window blocks, if there are any.
    sliding_window: int = 0
    window_block_bytes: int = 0
    is_recurrent: bool = False
    state_slot_bytes: int = 0
    # It depends on a setting and changes every reply, so the fingerprint has it.
    uses_long_rope_factors: bool = False
    # Of the weight store's file, if they are mapped from there.
    mapped_bytes: int = 0
    self_check_failure: str = ""
    # None unless `make_executor` gives a LoraExecutor.
    lora_targets: LoraTargets | None = None
