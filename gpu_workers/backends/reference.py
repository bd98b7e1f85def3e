"""Plain PyTorch: the oracle for the other back ends, and what runs where they cannot."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from gpu_workers.backends.interface import BatchLimits, Forward, StepBudget
from gpu_workers.backends.paged_attention import AttentionMetadata
from gpu_workers.backends.reference_operations import ReferenceCache, ReferenceOperations
from gpu_workers.backends.torch_base import TorchBackend, TorchExecutor, copy_block
from gpu_workers.batch import Batch
from gpu_workers.distributed.group import TensorParallelGroup
from gpu_workers.kv_cache.spec import BLOCK_SIZE, KVCacheSpec
from gpu_workers.layers.lora import LoraWeights
from gpu_workers.layers.operations import FusedLinear


class ReferenceBackend(TorchBackend):
    name = "reference"
    # PyTorch's matmuls change their order of summation with the row count.
    deterministic = False

    def __init__(self, threads: int, device: torch.device, self_check_failure: str = "") -> None:
        super().__init__(device, torch.float32)
        self.numerics = "reference" if device.type == "cpu" else f"reference-{device.type}"
        self.self_check_failure = self_check_failure
        torch.set_num_threads(threads)
        self.step_budget = StepBudget.for_cpu(threads)

    def pack_router(self, linear: FusedLinear) -> FusedLinear:
        return self.pack(linear)

    def pack_experts(self, experts: Iterable[FusedLinear], top_k: int) -> list[FusedLinear]:
        return [self.pack(expert) for expert in experts]

    def warm_up(
        self, forward: Forward, spec: KVCacheSpec, limits: BatchLimits, tp_group: TensorParallelGroup
    ) -> None:
        """Runs no step: they are short here, and fit in the memory that the cache leaves."""
        if self.device.type == "cuda" and tp_group.size > 1:
            tp_group.use_nccl()

    def make_executor(
        self, forward: Forward, spec: KVCacheSpec, limits: BatchLimits, tp_group: TensorParallelGroup
    ) -> "ReferenceExecutor":
        cache = ReferenceCache(layers=[])
        with self.device:
            for index, layer in enumerate(spec.layers):
                num_blocks = limits.num_window_blocks if layer.in_window_blocks else limits.num_blocks
                cache.layers.append(
                    torch.empty(2, num_blocks * BLOCK_SIZE, layer.num_kv_heads, layer.head_dim)
                )
                if layer.in_window_blocks:
                    cache.window_layers.add(index)
            cache.states += [torch.empty(limits.num_state_slots, *shape) for shape in spec.state_shapes]
        return ReferenceExecutor(forward, cache, tp_group, self.device)


class ReferenceExecutor(TorchExecutor):
    def __init__(
        self, forward: Forward, cache: ReferenceCache, tp_group: TensorParallelGroup, device: torch.device
    ) -> None:
        super().__init__(device)
        self._forward = forward
        self._cache = cache
        self._tp_group = tp_group
        self.adapters: dict[int, LoraWeights] = {}

    def pack_adapter(self, weights: LoraWeights) -> LoraWeights:
        return {
            name: replace(
                module, a=module.a.to(self._device, torch.float32), b=module.b.to(self._device, torch.float32)
            )
            for name, module in weights.items()
        }

    def kv_caches(self, in_window_blocks: bool = False) -> Iterator[torch.Tensor]:
        for index, layer in enumerate(self._cache.layers):
            if (index in self._cache.window_layers) == in_window_blocks:
                yield from layer

    def run_copies(self, batch: Batch) -> None:
        super().run_copies(batch)
        for source, target in batch.window_blocks_to_copy():
            for cache in self.kv_caches(in_window_blocks=True):
                copy_block(cache, source, target)
        for source, target in batch.states_to_copy():
            for slots in self._cache.states:
                slots[target] = slots[source]

    def compute_logits(self, metadata: AttentionMetadata) -> torch.Tensor:
        adapters = {handle: self.adapters[handle] for handle in metadata.batch.adapter_handles if handle}
        operations = ReferenceOperations(
            metadata, self._cache, self._tp_group, self.report_progress, adapters
        )
        logits: torch.Tensor = self._forward(operations)
        return logits
