"""Holds weights and the KV cache on one GPU, or in ordinary memory under Triton's interpreter."""

import torch

from gpu_workers.backends.cuda.executor import CudaExecutor, dummy_batch
from gpu_workers.backends.interface import BatchLimits, Forward, StepBudget
from gpu_workers.backends.torch_base import TorchBackend
from gpu_workers.distributed.group import TensorParallelGroup
from gpu_workers.kv_cache.spec import BLOCK_SIZE, KVCacheSpec
from gpu_workers.sampling.interface import SamplerInput


class CudaBackend(TorchBackend):
    has_window_blocks = False
    step_budget = StepBudget(
        multiply_adds=16e12,
        min_tokens=512,
        max_tokens=4096,
        max_prefill_tokens=512,
        max_speculative_batch_tokens=64,
    )

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.name = "cuda" if device.type == "cuda" else "cuda-interpreted"
        self.deterministic = True

    def allocate_kv_cache(self, spec: KVCacheSpec, num_blocks: int) -> torch.Tensor:
        """[layer, keys or values, slot, KV head, dimension]. In its families, all layers are alike."""
        (layer,) = set(spec.layers)
        shape = len(spec.layers), 2, num_blocks * BLOCK_SIZE, layer.num_kv_heads, layer.head_dim
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def warm_up(
        self, forward: Forward, spec: KVCacheSpec, limits: BatchLimits, tp_group: TensorParallelGroup
    ) -> None:
        """Runs the step that needs the most memory, which PyTorch then keeps in reserve."""
        if self.device.type != "cuda":
            return
        if tp_group.size > 1:
            tp_group.use_nccl()
        executor = CudaExecutor(forward, self.allocate_kv_cache(spec, 1), limits, tp_group)
        executor.forward(dummy_batch(limits.max_num_tokens, limits.max_num_logits))
        executor.sample(
            [
                SamplerInput(
                    row=row, temperature=1.0, uniform=0.5, top_p=0.9, typical_p=0.9, num_top_logprobs=1
                )
                for row in range(limits.max_num_logits)
            ]
        )

    def make_executor(
        self, forward: Forward, spec: KVCacheSpec, limits: BatchLimits, tp_group: TensorParallelGroup
    ) -> CudaExecutor:
        executor = CudaExecutor(forward, self.allocate_kv_cache(spec, limits.num_blocks), limits, tp_group)
        executor.capture_graphs()
        return executor
