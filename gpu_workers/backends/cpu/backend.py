"""Runs a model on the native kernels. A step replays a recording, so it runs no model code in Python."""

from collections.abc import Iterable
from typing import Any

import torch

from gpu_workers.backends.cpu.cache import CpuCache, cache_bytes
from gpu_workers.backends.cpu.lora_packing import PackedAdapter, pack_adapter
from gpu_workers.backends.cpu.packing import CpuLinear, Packer
from gpu_workers.backends.cpu.paths import load_kernels, numerics_of
from gpu_workers.backends.cpu.recorder import Buffer, Recorder
from gpu_workers.backends.interface import CPU, BatchLimits, Forward, StepBudget
from gpu_workers.batch import SEALED_WORDS, Batch
from gpu_workers.distributed.group import TensorParallelGroup
from gpu_workers.kv_cache.spec import CacheBytes, KVCacheSpec, blocks_for
from gpu_workers.layers.lora import LoraWeights
from gpu_workers.layers.operations import FusedLinear
from gpu_workers.sampling.interface import SamplerInput, SamplerOutput
from gpu_workers.weights.quantization import vocabulary_dtype
from tokenline.errors import StartupError


class CpuBackend:
    deterministic = True
    device = CPU
    self_check_failure = ""

    def __init__(self, path: str, threads: int, quantize: str | None) -> None:
        # PyTorch only loads weights here; its idle threads would spin against ours.
        torch.set_num_threads(1)
        self.name = f"cpu-{path}"
        self.numerics = numerics_of(path)
        self.dtype = getattr(torch, quantize or "bfloat16")
        # The bf16 instructions do twice the arithmetic, so a step of the same length holds twice the tokens.
        speedup = 2 if path == "avx512" else 1
        self.step_budget = StepBudget.for_cpu(
            threads, max_speculative_batch_tokens=12 * speedup, prefill_tokens_per_thread=16 * speedup
        )
        self.weight_bytes = 0
        self._kernels = load_kernels(path)
        self._pool = self._kernels.ThreadPool(threads)
        self._packer = Packer()
        # For one token, in any matmul.
        self.widest_input = 0

    def pack(self, linear: FusedLinear) -> CpuLinear:
        dtype = vocabulary_dtype(self.dtype) if linear.is_vocabulary else self.dtype
        return self._count(self._packer.pack(linear, dtype))

    def pack_router(self, linear: FusedLinear) -> CpuLinear:
        return self._count(self._packer.pack(linear, torch.bfloat16))

    def pack_experts(self, experts: Iterable[FusedLinear], top_k: int) -> list[CpuLinear]:
        packed = [self._count(self._packer.pack(expert, self.dtype), top_k) for expert in experts]
        if len({expert.kernels for expert in packed}) > 1 or len(packed[0].parts) > 1:
            raise StartupError(
                "The experts of one layer are quantized in ways that cannot run together, "
                "as when only some of them are quantized."
            )
        return packed

    def end_packing(self) -> None:
        """Lets go of the memory that it packed into, which the store's copy may have replaced."""
        self._packer = Packer()

    def _count(self, packed: CpuLinear, rows_per_token: int = 1) -> CpuLinear:
        self.weight_bytes += packed.nbytes
        self.widest_input = max(self.widest_input, rows_per_token * packed.num_inputs)
        return packed

    def cache_bytes(self, spec: KVCacheSpec) -> CacheBytes:
        return cache_bytes(spec)

    def warm_up(
        self, forward: Forward, spec: KVCacheSpec, limits: BatchLimits, tp_group: TensorParallelGroup
    ) -> None:
        """Nothing to reserve: activations are small beside the half of memory that the cache leaves."""

    def make_executor(
        self, forward: Forward, spec: KVCacheSpec, limits: BatchLimits, tp_group: TensorParallelGroup
    ) -> "CpuExecutor":
        if tp_group.size > 1 and (memory := tp_group.share_memory(self._shared_bytes(limits, tp_group))):
            tp_group.shm_communicator = self._kernels.ShmCommunicator(memoryview(memory), tp_group.size)
        cache = CpuCache(self._kernels, spec, limits)
        recorder = Recorder(self._kernels, self._pool, cache, limits, tp_group)
        return CpuExecutor(self._kernels, self._pool, cache, recorder, forward(recorder))

    def _shared_bytes(self, limits: BatchLimits, tp_group: TensorParallelGroup) -> int:
        """Two buffers for the largest all-gather or batch. Like the cache, they cost only what is used."""
        activation_words = limits.max_num_tokens * self.widest_input * tp_group.size
        logits_words = limits.max_num_logits * limits.vocab_size
        # Two block tables for each row, and a few more numbers. Each block may also be copied, and sealed.
        num_units = limits.num_blocks + limits.num_window_blocks + limits.num_state_slots
        batch_words = limits.max_num_tokens * (2 * blocks_for(limits.max_model_len) + 16)
        batch_words += (2 + SEALED_WORDS) * num_units
        buffer_words = max(activation_words, logits_words, batch_words) + 1024
        return 2 * buffer_words * torch.int32.itemsize


class CpuExecutor:
    def __init__(self, kernels: Any, pool: Any, cache: CpuCache, recorder: Recorder, logits: Buffer) -> None:
        self._kernels = kernels
        self._pool = pool
        self.cache = cache
        self._recorder = recorder
        self._logits = logits
        self._num_logits = 0
        self.adapters: dict[int, PackedAdapter] = {}

    def pack_adapter(self, weights: LoraWeights) -> PackedAdapter:
        return pack_adapter(self._kernels, self._recorder.lora_sites, weights)

    def forward(self, batch: Batch) -> None:
        # Held for the whole step: on a rank that lags, another thread may already be unloading one.
        adapters = [self.adapters[handle] if handle else None for handle in batch.adapter_handles]
        native_adapters = [adapter and adapter.native for adapter in adapters]
        self.cache.begin_step(batch)
        for segment in self._recorder.segments:
            segment(batch, native_adapters)
        self.cache.end_step(batch)
        self._num_logits = len(batch.logits_indices)

    def logits(self) -> torch.Tensor:
        return self._logits.values[: self._num_logits, : self._logits.width]

    def sample(self, inputs: list[SamplerInput]) -> list[SamplerOutput]:
        outputs: list[SamplerOutput] = self._kernels.sample(
            self._pool, self._logits.matrix, inputs, SamplerOutput
        )
        return outputs

    def count_progress(self) -> int:
        items_done: int = self._pool.items_done()
        return items_done
