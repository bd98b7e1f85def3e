"""Runs a model on the native kernels. A step replays a recording, so it runs no model code in Python."""

from importlib import import_module
from typing import Any

import torch

from gpu_workers.backends.cpu.allocation import lazy_zeros
from gpu_workers.backends.cpu.packing import STRIP_COLUMNS, CpuLinear, Packer, round_up
from gpu_workers.backends.cpu.recorder import Buffer, Recorder
from gpu_workers.backends.interface import CPU, BatchLimits, Forward, StepBudget
from gpu_workers.batch import Batch
from gpu_workers.distributed.group import TensorParallelGroup
from gpu_workers.kv_cache.spec import BLOCK_SIZE, KVCacheSpec, blocks_for
from gpu_workers.layers.operations import FusedLinear
from gpu_workers.sampling.interface import SamplerInput, SamplerOutput

# As kBlocksPerSlab in native/kv_cache.h, which describes the cache's layout.
_BLOCKS_PER_SLAB = 16


def load_kernels(path: str) -> Any:
    """A path is one instruction set's build of the kernels."""
    return import_module(f"gpu_workers.backends.cpu._{path}")


def available_paths() -> list[str]:
    """The paths that were built and that this processor can run, fastest first."""
    try:
        paths: list[str] = load_kernels("portable").supported_paths()
    except ImportError:
        return []
    try:
        load_kernels("avx512_emulated")
    except ImportError:
        return paths
    return [*paths, "avx512_emulated"]


class CpuBackend:
    deterministic = True
    device = CPU

    def __init__(self, path: str, threads: int, int8: bool) -> None:
        # PyTorch only loads weights here; its idle threads would spin against ours.
        torch.set_num_threads(1)
        self.name = f"cpu-{path}"
        self.dtype = torch.int8 if int8 else torch.bfloat16
        # The bf16 instructions do twice the arithmetic, so a step of the same length holds twice the tokens.
        speedup = 2 if path == "avx512" else 1
        self.step_budget = StepBudget.for_cpu(
            threads, max_speculative_batch_tokens=12 * speedup, prefill_tokens_per_thread=16 * speedup
        )
        self.weight_bytes = 0
        self._kernels = load_kernels(path)
        self._pool = self._kernels.ThreadPool(threads)
        self._packer = Packer(self.dtype)
        self._widest_input = 0

    def pack(self, linear: FusedLinear) -> CpuLinear:
        packed = self._packer.pack(linear)
        self.weight_bytes += packed.words.nbytes + (0 if packed.scales is None else packed.scales.nbytes)
        self._widest_input = max(self._widest_input, packed.num_inputs)
        return packed

    def block_bytes(self, spec: KVCacheSpec) -> int:
        return spec.num_layers * spec.num_kv_heads * _words_per_head(spec) * torch.int32.itemsize

    def warm_up(
        self, forward: Forward, spec: KVCacheSpec, limits: BatchLimits, tp_group: TensorParallelGroup
    ) -> None:
        """Nothing to reserve: activations are small beside the half of memory that the cache leaves."""

    def make_executor(
        self, forward: Forward, spec: KVCacheSpec, limits: BatchLimits, tp_group: TensorParallelGroup
    ) -> "CpuExecutor":
        if tp_group.size > 1 and (memory := tp_group.share_memory(self._shared_bytes(limits, tp_group))):
            tp_group.shm_communicator = self._kernels.ShmCommunicator(memoryview(memory), tp_group.size)
        num_slabs = round_up(limits.num_blocks, _BLOCKS_PER_SLAB) // _BLOCKS_PER_SLAB
        shape = num_slabs, spec.num_layers, spec.num_kv_heads, _BLOCKS_PER_SLAB, _words_per_head(spec)
        kv_cache = lazy_zeros(shape, torch.int32)
        recorder = Recorder(self._kernels, self._pool, kv_cache.flatten(2), limits, tp_group)
        logits = forward(recorder)
        return CpuExecutor(self._kernels, self._pool, kv_cache, recorder, logits)

    def _shared_bytes(self, limits: BatchLimits, tp_group: TensorParallelGroup) -> int:
        """Two buffers for the largest all-gather or batch. Like the cache, they cost only what is used."""
        activation_words = limits.max_num_tokens * self._widest_input * tp_group.size
        logits_words = limits.max_num_logits * limits.vocab_size
        # A block table for each row, and a few more numbers.
        batch_words = limits.max_num_tokens * (blocks_for(limits.max_model_len) + 16)
        buffer_words = max(activation_words, logits_words, batch_words) + 1024
        return 2 * buffer_words * torch.int32.itemsize


def _words_per_head(spec: KVCacheSpec) -> int:
    """In one block. A word is two bf16 values, so there is one for each dimension of a key and its value."""
    return round_up(spec.head_dim, STRIP_COLUMNS) * BLOCK_SIZE


class CpuExecutor:
    def __init__(
        self, kernels: Any, pool: Any, kv_cache: torch.Tensor, recorder: Recorder, logits: Buffer
    ) -> None:
        self._kernels = kernels
        self._pool = pool
        self._kv_cache = kv_cache.numpy()
        self._recorder = recorder
        self._logits = logits
        self._num_logits = 0

    def forward(self, batch: Batch) -> None:
        for source, target in batch.blocks_to_copy():
            self._block(target)[:] = self._block(source)
        for segment in self._recorder.segments:
            segment(batch)
        self._num_logits = len(batch.logits_indices)

    def _block(self, block: int) -> Any:
        slab, within_slab = divmod(block, _BLOCKS_PER_SLAB)
        return self._kv_cache[slab, :, :, within_slab]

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
