"""What the back ends that hold their weights and KV cache as plain tensors have in common."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from gpu_workers.backends.interface import CPU
from gpu_workers.backends.paged_attention import AttentionMetadata
from gpu_workers.batch import Batch
from gpu_workers.kv_cache.spec import BLOCK_SIZE, KVCacheSpec
from gpu_workers.layers.operations import FusedLinear, Linear
from gpu_workers.sampling.interface import SamplerInput, SamplerOutput
from gpu_workers.sampling.sampler import sample


class TorchBackend:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.weight_bytes = 0

    def pack(self, linear: FusedLinear) -> FusedLinear:
        up_proj = linear.up_proj and self._to_device(linear.up_proj)
        return replace(linear, proj=self._to_device(linear.proj), up_proj=up_proj)

    def _to_device(self, linear: Linear) -> Linear:
        weight = torch.empty(linear.weight.shape, dtype=self.dtype, device=self.device).copy_(linear.weight)
        self.weight_bytes += weight.nbytes
        return Linear(weight, None if linear.bias is None else linear.bias.to(self.device))

    def block_bytes(self, spec: KVCacheSpec) -> int:
        return 2 * spec.num_layers * spec.num_kv_heads * spec.head_dim * BLOCK_SIZE * self.dtype.itemsize

    def allocate_kv_cache(self, spec: KVCacheSpec, num_blocks: int) -> torch.Tensor:
        """[layer, keys or values, slot, KV head, dimension]."""
        shape = spec.num_layers, 2, num_blocks * BLOCK_SIZE, spec.num_kv_heads, spec.head_dim
        return torch.empty(shape, dtype=self.dtype, device=self.device)


class TorchExecutor:
    """Runs eagerly, and samples with the reference sampler."""

    def __init__(self, device: torch.device = CPU) -> None:
        self._device = device
        self._logits = torch.empty(0)
        self._progress = 0

    def kv_caches(self) -> Iterator[torch.Tensor]:
        """Each is [slot, ...]."""
        raise NotImplementedError

    def compute_logits(self, metadata: AttentionMetadata) -> torch.Tensor:
        raise NotImplementedError

    def forward(self, batch: Batch) -> None:
        with torch.no_grad(), self._device:
            for source, target in batch.blocks_to_copy():
                for cache in self.kv_caches():
                    blocks = cache.unflatten(0, (-1, BLOCK_SIZE))
                    blocks[target] = blocks[source]
            self._logits = self.compute_logits(AttentionMetadata(batch))

    def logits(self) -> torch.Tensor:
        return self._logits

    def sample(self, inputs: list[SamplerInput]) -> list[SamplerOutput]:
        logits = self._logits.cpu()
        outputs = []
        for params in inputs:
            outputs.append(sample(logits[params.row], params))
            self.report_progress()
        return outputs

    def report_progress(self) -> None:
        self._progress += 1

    def count_progress(self) -> int:
        return self._progress
