"""Holds weights and the cache on one GPU, or in ordinary memory under Triton's interpreter."""

import torch

from gpu_workers.backends.cuda.executor import CudaExecutor, idle_batch
from gpu_workers.backends.interface import CacheShape, Capacity, Forward, Pace
from gpu_workers.backends.paging import TensorBackend
from gpu_workers.batch import Draw
from gpu_workers.group.collectives import Group


class CudaBackend(TensorBackend):
    pace = Pace(step_work=16e12, least_rows=512, most_rows=4096, prefill_rows=512, spare_rows=64)

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.name = "cuda" if device.type == "cuda" else "cuda-interpreted"
        self.deterministic = True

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
