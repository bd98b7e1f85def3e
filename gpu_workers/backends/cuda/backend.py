"""Holds weights and the KV cache on one GPU, or in ordinary memory under Triton's interpreter."""

from collections.abc import Iterable
from dataclasses import replace

import torch
import triton

from gpu_workers.backends.cuda.executor import CudaExecutor
from gpu_workers.backends.cuda.kv_cache import CudaCache
from gpu_workers.backends.cuda.survey import ModelSurvey
from gpu_workers.backends.cuda.tilings import Gpu
from gpu_workers.backends.cuda.weights import CudaLinear, Packer
from gpu_workers.backends.interface import BatchLimits, Forward, StepBudget
from gpu_workers.backends.torch_base import plain_cache_bytes
from gpu_workers.distributed.group import TensorParallelGroup
from gpu_workers.kv_cache.spec import CacheBytes, KVCacheSpec
from gpu_workers.layers.operations import FusedLinear
from gpu_workers.weights.quantization import vocabulary_dtype


class CudaBackend:
    step_budget = StepBudget(
        multiply_adds=16e12,
        min_tokens=512,
        max_tokens=4096,
        max_prefill_tokens=512,
        max_speculative_batch_tokens=64,
    )

    def __init__(
        self, device: torch.device, dtype: torch.dtype, quantize: str | None = None, max_lora_rank: int = 16
    ) -> None:
        """`dtype` is that of the cache, and of what matmuls read."""
        self.device = device
        self.dtype: torch.dtype = getattr(torch, quantize) if quantize else dtype
        self.compute_dtype = dtype
        self.gpu = Gpu.of(device)
        self.name = "cuda" if device.type == "cuda" else "cuda-interpreted"
        self.deterministic = True
        self.self_check_failure = ""
        self.weight_bytes = 0
        self.packer = Packer(device, dtype)
        self._max_lora_rank = max_lora_rank
        # Each generation has its own tiles and tensor cores, and each release of Triton its own layouts.
        generation = f"cuda-sm{self.gpu.capability}" if self.gpu.capability else self.name
        self.numerics = f"{generation}-triton{triton.__version__}" + (
            "-float16" if dtype == torch.float16 else ""
        )

    def pack(self, linear: FusedLinear) -> CudaLinear:
        dtype = vocabulary_dtype(self.dtype) if linear.is_vocabulary else self.dtype
        return self._count(self.packer.pack(linear, dtype))

    def pack_router(self, linear: FusedLinear) -> CudaLinear:
        if not self.dtype.is_floating_point and isinstance(weight := linear.proj.weight, torch.Tensor):
            # The loader corrects for bf16's rounding then.
            linear = replace(linear, proj=replace(linear.proj, weight=weight.bfloat16()))
        return self._count(self.packer.pack(linear, self.compute_dtype))

    def pack_experts(self, experts: Iterable[FusedLinear], top_k: int) -> CudaLinear:
        return self._count(self.packer.pack_experts(experts, self.dtype))

    def _count(self, packed: CudaLinear) -> CudaLinear:
        self.weight_bytes += packed.nbytes
        return packed

    def cache_bytes(self, spec: KVCacheSpec) -> CacheBytes:
        return plain_cache_bytes(spec, self.compute_dtype)

    def warm_up(
        self, forward: Forward, spec: KVCacheSpec, limits: BatchLimits, tp_group: TensorParallelGroup
    ) -> None:
        """Runs the step that needs the most memory, which PyTorch then keeps in reserve."""
        if self.device.type != "cuda":
            return
        if tp_group.size > 1:
            tp_group.use_nccl()
        # What packing left behind.
        torch.cuda.empty_cache()
        smallest_cache = replace(limits, num_blocks=1, num_window_blocks=1, num_state_slots=1)
        self.make_eager_executor(forward, spec, smallest_cache, tp_group).warm_up()

    def make_executor(
        self, forward: Forward, spec: KVCacheSpec, limits: BatchLimits, tp_group: TensorParallelGroup
    ) -> CudaExecutor:
        executor = self.make_eager_executor(forward, spec, limits, tp_group)
        executor.capture_graphs()
        return executor

    def make_eager_executor(
        self, forward: Forward, spec: KVCacheSpec, limits: BatchLimits, tp_group: TensorParallelGroup
    ) -> CudaExecutor:
        cache = CudaCache(spec, limits, self.compute_dtype, self.device)
        return CudaExecutor(
            forward, ModelSurvey(forward, spec), cache, limits, self.gpu, self._max_lora_rank, tp_group
        )
