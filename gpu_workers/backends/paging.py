"""Weights and a cache of plain tensors, and where a batch's tokens lie in it."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from gpu_workers.backends.interface import CPU, Affine, CacheShape, Projection
from gpu_workers.backends.reference_sampler import pick
from gpu_workers.batch import Batch, Draw, Pick
from gpu_workers.block_pool import BLOCK_TOKENS


class Paging:
    def __init__(self, batch: Batch) -> None:
        self.tokens = torch.tensor(batch.tokens)
        self.output_rows = torch.tensor(batch.output_rows, dtype=torch.long)
        tables = torch.tensor(batch.block_tables)
        # For each chunk: its rows, and the cache slot of every position up to its end.
        self.chunks: list[tuple[slice, torch.Tensor]] = []
        positions, written = [], []
        for first_row, rows, start, table in torch.tensor(batch.chunks).view(-1, 4).tolist():
            context = torch.arange(start + rows)
            slots = tables[table + context // BLOCK_TOKENS] * BLOCK_TOKENS + context % BLOCK_TOKENS
            self.chunks.append((slice(first_row, first_row + rows), slots))
            positions.append(context[start:])
            written.append(slots[start:])
        self.positions = torch.cat(positions)
        self.written = torch.cat(written)

    def attend(
        self,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        scale: float,
        window: int,
        softcap: float | None = None,
    ) -> torch.Tensor:
        """`queries` is [row, head, size]; `keys` and `values` are [slot, KV head, size]."""
        outputs = []
        for rows, slots in self.chunks:
            distance = self.positions[rows, None] - torch.arange(len(slots))
            hidden = (distance < 0) | (distance >= (window or len(slots)))
            grouped = queries[rows].unflatten(1, (keys.shape[1], -1))
            scores = torch.einsum("rhgd,shd->hgrs", grouped, keys[slots]) * scale
            if softcap:
                scores = softcap * torch.tanh(scores / softcap)
            weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
            outputs.append(torch.einsum("hgrs,shd->rhgd", weights, values[slots]).flatten(1, 2))
        return torch.cat(outputs)


class TensorBackend:
    """What the back ends that hold weights and cache as plain tensors have in common."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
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


class TensorExecutor:
    """What the executors that hold their cache as [slot, ...] tensors have in common."""

    def __init__(self, device: torch.device = CPU) -> None:
        self._device = device
        self._logits = torch.empty(0)

    def caches(self) -> Iterator[torch.Tensor]:
        raise NotImplementedError

    def compute(self, paging: Paging) -> torch.Tensor:
        raise NotImplementedError

    def forward(self, batch: Batch) -> None:
        with torch.no_grad(), self._device:
            for source, target in batch.block_copies():
                for cache in self.caches():
                    blocks = cache.unflatten(0, (-1, BLOCK_TOKENS))
                    blocks[target] = blocks[source]
            self._logits = self.compute(Paging(batch))

    def logits(self) -> torch.Tensor:
        return self._logits

    def sample(self, draws: list[Draw]) -> list[Pick]:
        logits = self._logits.cpu()
        return [pick(logits[draw.row], draw) for draw in draws]
