"""Plain PyTorch: the oracle for the other back ends, and what runs where they cannot."""

from collections.abc import Callable, Iterator

import torch
from torch.nn import functional

from gpu_workers.backends.interface import BatchLimits, Forward, StepBudget
from gpu_workers.backends.paged_attention import AttentionMetadata, paged_attention
from gpu_workers.backends.torch_base import TorchBackend, TorchExecutor
from gpu_workers.distributed.group import TensorParallelGroup
from gpu_workers.kv_cache.spec import KVCacheSpec
from gpu_workers.layers.operations import AttentionSpec, FusedLinear, Norm


class ReferenceBackend(TorchBackend):
    name = "reference"
    # PyTorch's matmuls change their order of summation with the row count.
    deterministic = False

    def __init__(self, threads: int, device: torch.device) -> None:
        super().__init__(device, torch.float32)
        torch.set_num_threads(threads)
        self.step_budget = StepBudget.for_cpu(threads)

    def warm_up(
        self, forward: Forward, spec: KVCacheSpec, limits: BatchLimits, tp_group: TensorParallelGroup
    ) -> None:
        """Runs no step: they are short here, and fit in the memory that the cache leaves."""
        if self.device.type == "cuda" and tp_group.size > 1:
            tp_group.use_nccl()

    def make_executor(
        self, forward: Forward, spec: KVCacheSpec, limits: BatchLimits, tp_group: TensorParallelGroup
    ) -> "ReferenceExecutor":
        return ReferenceExecutor(forward, self.allocate_kv_cache(spec, limits.num_blocks), tp_group)


class ReferenceExecutor(TorchExecutor):
    def __init__(self, forward: Forward, kv_cache: torch.Tensor, tp_group: TensorParallelGroup) -> None:
        super().__init__(kv_cache.device)
        self._forward = forward
        self._kv_cache = kv_cache
        self._tp_group = tp_group

    def kv_caches(self) -> Iterator[torch.Tensor]:
        return iter(self._kv_cache.flatten(0, 1).unbind())

    def compute_logits(self, metadata: AttentionMetadata) -> torch.Tensor:
        operations = ReferenceOperations(metadata, self._kv_cache, self._tp_group, self.report_progress)
        logits: torch.Tensor = self._forward(operations)
        return logits


class ReferenceOperations:
    def __init__(
        self,
        metadata: AttentionMetadata,
        kv_cache: torch.Tensor,
        tp_group: TensorParallelGroup,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        self._on_progress = on_progress
        self._metadata = metadata
        self._kv_cache = kv_cache
        self._tp_group = tp_group

    def embed(
        self,
        table: FusedLinear,
        shard: range,
        by_position: bool = False,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        index = (self._metadata.positions if by_position else self._metadata.input_ids) - shard.start
        in_shard = (index >= 0) & (index < len(shard))
        rows = torch.zeros(len(index), table.proj.weight.shape[1])
        rows[in_shard] = table.proj.weight[index[in_shard]]
        return rows if residual is None else rows + residual

    def linear(
        self, rows: torch.Tensor, weight: FusedLinear, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        self._on_progress()
        rows = _normalise(rows, weight.norm)
        output = functional.linear(rows, weight.proj.weight, weight.proj.bias)
        if weight.activation == "silu":
            output = functional.silu(output)
        elif weight.activation == "gelu_tanh":
            output = functional.gelu(output, approximate="tanh")
        if weight.up_proj:
            output = output * functional.linear(rows, weight.up_proj.weight, weight.up_proj.bias)
        return output if residual is None else output + residual

    def attention(self, qkv: torch.Tensor, spec: AttentionSpec) -> torch.Tensor:
        if spec.num_kv_heads == 0:
            return qkv
        head_counts = [spec.num_heads, spec.num_kv_heads, spec.num_kv_heads]
        heads = qkv.view(len(qkv), sum(head_counts), spec.head_dim)
        queries, keys, values = heads.split(head_counts, dim=1)
        queries = self._rotate(_normalise(queries, spec.q_norm), spec.rotary_table)
        keys = self._rotate(_normalise(keys, spec.k_norm), spec.rotary_table)
        key_cache, value_cache = self._kv_cache[spec.layer_index]
        key_cache[self._metadata.slot_mapping] = keys
        value_cache[self._metadata.slot_mapping] = values
        output = paged_attention(
            self._metadata,
            queries,
            key_cache,
            value_cache,
            spec.scale,
            spec.sliding_window,
            self._on_progress,
        )
        return output.flatten(1)

    def slice_columns(
        self, rows: torch.Tensor, columns: range, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        rows = rows[:, columns.start : columns.stop]
        return rows if residual is None else rows + residual

    def all_gather(self, rows: torch.Tensor, shards: list[range]) -> torch.Tensor:
        return self._tp_group.all_gather(rows, shards)

    def select_logits_rows(self, rows: torch.Tensor) -> torch.Tensor:
        return rows[self._metadata.logits_indices]

    def _rotate(self, heads: torch.Tensor, table: torch.Tensor | None) -> torch.Tensor:
        if table is None:
            return heads
        cosines, sines = table[self._metadata.positions, None].chunk(2, dim=-1)
        half = cosines.shape[-1]
        first, second, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
        return torch.cat([first * cosines - second * sines, second * cosines + first * sines, rest], dim=-1)


def _normalise(rows: torch.Tensor, norm: Norm | None) -> torch.Tensor:
    if norm is None:
        return rows
    if norm.is_layer_norm:
        return functional.layer_norm(rows, rows.shape[-1:], norm.weight, norm.bias, norm.eps)
    return functional.rms_norm(rows, rows.shape[-1:], norm.weight, norm.eps)
