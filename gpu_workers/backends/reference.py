"""Plain PyTorch: the oracle for the other back ends, and the fallback where they cannot run."""

from collections.abc import Iterator

import torch
from torch.nn import functional

from gpu_workers.backends.interface import Attention, CacheShape, Capacity, Forward, Norm, Pace, Projection
from gpu_workers.backends.paging import Paging, TensorBackend, TensorExecutor
from gpu_workers.group.collectives import Group


class ReferenceBackend(TensorBackend):
    name = "reference"
    # PyTorch's products change their order of summation with the row count.
    deterministic = False

    def __init__(self, threads: int, device: torch.device) -> None:
        super().__init__(device, torch.float32)
        torch.set_num_threads(threads)
        self.pace = Pace.of_processor(threads)

    def warm_up(self, forward: Forward, shape: CacheShape, capacity: Capacity, group: Group) -> None:
        """Steps are short here, and fit in what the cache leaves."""
        if self.device.type == "cuda" and group.size > 1:
            group.gather_over_nccl()

    def prepare(
        self, forward: Forward, shape: CacheShape, capacity: Capacity, group: Group
    ) -> "ReferenceExecutor":
        return ReferenceExecutor(forward, self.new_cache(shape, capacity.blocks), group)


class ReferenceExecutor(TensorExecutor):
    def __init__(self, forward: Forward, cache: torch.Tensor, group: Group) -> None:
        super().__init__(cache.device)
        self._forward = forward
        self._cache = cache
        self._group = group

    def caches(self) -> Iterator[torch.Tensor]:
        return iter(self._cache.flatten(0, 1).unbind())

    def compute(self, paging: Paging) -> torch.Tensor:
        logits: torch.Tensor = self._forward(ReferenceOperations(paging, self._cache, self._group))
        return logits


class ReferenceOperations:
    def __init__(self, paging: Paging, cache: torch.Tensor, group: Group) -> None:
        self._paging = paging
        self._cache = cache
        self._group = group

    def embed(
        self, table: Projection, held: range, by_position: bool = False, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        index = (self._paging.positions if by_position else self._paging.tokens) - held.start
        known = (index >= 0) & (index < len(held))
        rows = torch.zeros(len(index), table.affine.weight.shape[1])
        rows[known] = table.affine.weight[index[known]]
        return rows if residual is None else rows + residual

    def columns(
        self, rows: torch.Tensor, wanted: range, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        rows = rows[:, wanted.start : wanted.stop]
        return rows if residual is None else rows + residual

    def gather(self, rows: torch.Tensor, shares: list[range]) -> torch.Tensor:
        return self._group.gather(rows, shares)

    def linear(
        self, rows: torch.Tensor, weight: Projection, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        rows = _normalise(rows, weight.norm)
        output = functional.linear(rows, weight.affine.weight, weight.affine.bias)
        if weight.activation == "silu":
            output = functional.silu(output)
        elif weight.activation == "gelu_tanh":
            output = functional.gelu(output, approximate="tanh")
        if weight.multiplier:
            output = output * functional.linear(rows, weight.multiplier.weight, weight.multiplier.bias)
        return output if residual is None else output + residual

    def attention(self, rows: torch.Tensor, attention: Attention) -> torch.Tensor:
        if attention.kv_heads == 0:
            return rows
        counts = [attention.query_heads, attention.kv_heads, attention.kv_heads]
        queries, keys, values = rows.view(len(rows), sum(counts), attention.head_size).split(counts, dim=1)
        queries = self._rotate(_normalise(queries, attention.query_norm), attention.rotary)
        keys = self._rotate(_normalise(keys, attention.key_norm), attention.rotary)
        cache = self._cache[attention.layer]
        cache[:, self._paging.written] = torch.stack([keys, values])
        return self._paging.attend(queries, cache[0], cache[1], attention.scale, attention.window).flatten(1)

    def select_outputs(self, rows: torch.Tensor) -> torch.Tensor:
        return rows[self._paging.output_rows]

    def _rotate(self, heads: torch.Tensor, table: torch.Tensor | None) -> torch.Tensor:
        if table is None:
            return heads
        cosines, sines = table[self._paging.positions, None].chunk(2, dim=-1)
        half = cosines.shape[-1]
        first, second, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
        return torch.cat([first * cosines - second * sines, second * cosines + first * sines, rest], dim=-1)


def _normalise(rows: torch.Tensor, norm: Norm | None) -> torch.Tensor:
    if norm is None:
        return rows
    if norm.centred:
        return functional.layer_norm(rows, rows.shape[-1:], norm.scale, norm.shift, norm.epsilon)
    return functional.rms_norm(rows, rows.shape[-1:], norm.scale, norm.epsilon)
