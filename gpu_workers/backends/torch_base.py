"""What the back ends that hold their weights and KV cache as plain tensors have in common."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from gpu_workers.backends.interface import CPU
from gpu_workers.backends.paged_attention import AttentionMetadata
from gpu_workers.batch import Batch
from gpu_workers.kv_cache.spec import BLOCK_SIZE, CacheBytes, KVCacheSpec
from gpu_workers.layers.operations import FusedLinear, Linear
from gpu_workers.layers.weight import dense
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
        weight = torch.empty(linear.weight.shape, dtype=self.dtype, device=self.device).copy_(
            dense(linear.weight)
        )
        self.weight_bytes += weight.nbytes
        return Linear(weight, None if linear.bias is None else linear.bias.to(self.device), linear.origin)

    def cache_bytes(self, spec: KVCacheSpec) -> CacheBytes:
        return plain_cache_bytes(spec, self.dtype)


def plain_cache_bytes(spec: KVCacheSpec, dtype: torch.dtype) -> CacheBytes:
    """With no padding."""

    def block_bytes(in_window_blocks: bool) -> int:
        layers = [layer for layer in spec.layers if layer.in_window_blocks == in_window_blocks]
        return 2 * BLOCK_SIZE * dtype.itemsize * sum(layer.num_kv_heads * layer.head_dim for layer in layers)

    state_floats = sum(rows * columns for rows, columns in spec.state_shapes)
    return CacheBytes(block_bytes(False), block_bytes(True), state_floats * torch.float32.itemsize)


def copy_block(cache: torch.Tensor, source: int, target: int) -> None:
    blocks = cache.unflatten(0, (len(cache) // BLOCK_SIZE, BLOCK_SIZE))
    blocks[target] = blocks[source]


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
            self.run_copies(batch)
            self._logits = self.compute_logits(AttentionMetadata(batch))

    def run_copies(self, batch: Batch) -> None:
        for source, target in batch.blocks_to_copy():
            for cache in self.kv_caches():
                copy_block(cache, source, target)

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
