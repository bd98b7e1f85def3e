"""Holds weights and the cache on one GPU, or in ordinary memory under Triton's interpreter."""

from dataclasses import replace

import torch

from gpu_workers.backends.cuda.executor import CudaExecutor, idle_batch
from gpu_workers.backends.interface import Affine, CacheShape, Capacity, Forward, Pace, Projection
from gpu_workers.batch import Draw
from gpu_workers.block_pool import BLOCK_TOKENS
from gpu_workers.group.collectives import Group


class CudaBackend:
    pace = Pace(step_work=16e12, least_rows=512, most_rows=4096, prefill_rows=512, spare_rows=64)

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.name = "cuda" if device.type == "cuda" else "cuda-interpreted"
        self.deterministic = True
        self.device = device
        self.dtype = dtype
        self.weight_bytes = 0

    def pack(self, projection: Projection) -> Projection:
        multiplier = projection.multiplier and self._place(projection.multiplier)
        return replace(projection, affine=self._place(projection.affine), multiplier=multiplier)

    def _place(self, affine: Affine) -> Affine:
        weight = torch.empty(affine.weight.shape, dtype=self.dtype, device=self.device).copy_(affine.weight)
        self.weight_bytes += weight.nbytes
        return Affine(weight, None if affine.bias is None else affine.bias.to(self.device))

    def block_bytes(self, shape: CacheShape) -> int:
        return 2 * shape.layers * shape.kv_heads * shape.head_size * BLOCK_TOKENS * self.dtype.itemsize

    def new_cache(self, shape: CacheShape, blocks: int) -> torch.Tensor:
        sizes = shape.layers, 2, blocks * BLOCK_TOKENS, shape.kv_heads, shape.head_size
        return torch.empty(sizes, dtype=self.dtype, device=self.device)

    def warm_up(self, forward: Forward, shape: CacheShape, capacity: Capacity, group: Group) -> None:
        """Runs the hungriest step, whose memory PyTorch then keeps in reserve."""
        if self.device.type != "cuda":
            return
        if group.size > 1:
            group.gather_over_nccl()
        executor = CudaExecutor(forward, self.new_cache(shape, 1), capacity, group)
        executor.forward(idle_batch(capacity.rows, capacity.output_rows))
        draw = Draw(0, 1.0, 0, 0.9, 0.0, 0.5, 1, (), 1.0, 0.0, 0.0, None, 0, typical_p=0.9)
        executor.sample([draw._replace(row=row) for row in range(capacity.output_rows)])

    def prepare(self, forward: Forward, shape: CacheShape, capacity: Capacity, group: Group) -> CudaExecutor:
        executor = CudaExecutor(forward, self.new_cache(shape, capacity.blocks), capacity, group)
        executor.capture_graphs()
        return executor
