"""Plain PyTorch: the oracle for the other back ends, and the fallback where they cannot run."""

from dataclasses import replace

import torch
from torch.nn import functional

from gpu_workers.backends.interface import Affine, Attention, CacheShape, Capacity, Forward, Norm, Projection
from gpu_workers.backends.reference_sampler import pick
from gpu_workers.batch import Batch, Draw, Pick
from gpu_workers.block_pool import BLOCK_TOKENS


class ReferenceBackend:
    name = "reference"
    # PyTorch's products change their order of summation with the row count.
    deterministic = False
    dtype = torch.float32

    def __init__(self, threads: int) -> None:
        torch.set_num_threads(threads)
        self.weight_bytes = 0

    def pack(self, projection: Projection) -> Projection:
        multiplier = projection.multiplier and self._convert(projection.multiplier)
        return replace(projection, affine=self._convert(projection.affine), multiplier=multiplier)

    def _convert(self, affine: Affine) -> Affine:
        weight = affine.weight.to(self.dtype, copy=True)
        self.weight_bytes += weight.nbytes
        return Affine(weight, affine.bias)

    def block_bytes(self, shape: CacheShape) -> int:
        return 2 * shape.layers * shape.kv_heads * shape.head_size * BLOCK_TOKENS * self.dtype.itemsize

    def prepare(self, forward: Forward, shape: CacheShape, capacity: Capacity) -> "ReferenceExecutor":
        slots = capacity.blocks * BLOCK_TOKENS
        cache = torch.empty(shape.layers, slots, 2, shape.kv_heads, shape.head_size, dtype=self.dtype)
        return ReferenceExecutor(forward, cache)


class ReferenceExecutor:
    def __init__(self, forward: Forward, cache: torch.Tensor) -> None:
        self._forward = forward
        self._cache = cache
        self._logits = torch.empty(0)

    def forward(self, batch: Batch) -> None:
        with torch.no_grad():
            self._logits = self._forward(ReferenceOperations(batch, self._cache))

    def logits(self) -> torch.Tensor:
        return self._logits

    def sample(self, draws: list[Draw]) -> list[Pick]:
        return [pick(self._logits[draw.row], draw) for draw in draws]


class ReferenceOperations:
    def __init__(self, batch: Batch, cache: torch.Tensor) -> None:
        self._cache = cache
        self._tokens = torch.tensor(batch.tokens)
        self._output_rows = torch.tensor(batch.output_rows, dtype=torch.long)
        tables = torch.tensor(batch.block_tables)
        # For each chunk: its rows, and the cache slot of every position up to its end.
        self._chunks: list[tuple[slice, torch.Tensor]] = []
        positions, written = [], []
        for first_row, rows, start, table in torch.tensor(batch.chunks).view(-1, 4).tolist():
            context = torch.arange(start + rows)
            slots = tables[table + context // BLOCK_TOKENS] * BLOCK_TOKENS + context % BLOCK_TOKENS
            self._chunks.append((slice(first_row, first_row + rows), slots))
            positions.append(context[start:])
            written.append(slots[start:])
        self.positions = torch.cat(positions)
        self._written = torch.cat(written)

    def embed(
        self, table: Projection, by_position: bool = False, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        rows = table.affine.weight[self.positions if by_position else self._tokens]
        return rows if residual is None else rows + residual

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
        counts = [attention.query_heads, attention.kv_heads, attention.kv_heads]
        queries, keys, values = rows.view(len(rows), sum(counts), attention.head_size).split(counts, dim=1)
        queries = self._rotate(_normalise(queries, attention.query_norm), attention.rotary)
        keys = self._rotate(_normalise(keys, attention.key_norm), attention.rotary)
        cache = self._cache[attention.layer]
        cache[self._written] = torch.stack([keys, values], dim=1)
        output = torch.empty_like(queries)
        for own, slots in self._chunks:
            distance = self.positions[own, None] - torch.arange(len(slots))
            visible = (distance >= 0) & (distance < (attention.window or len(slots)))
            past_keys, past_values = cache[slots].permute(1, 2, 0, 3)
            output[own] = functional.scaled_dot_product_attention(
                queries[None, own].transpose(1, 2),
                past_keys[None],
                past_values[None],
                attn_mask=visible,
                scale=attention.scale,
                enable_gqa=True,
            )[0].transpose(0, 1)
        return output.flatten(1)

    def select_outputs(self, rows: torch.Tensor) -> torch.Tensor:
        return rows[self._output_rows]

    def _rotate(self, heads: torch.Tensor, table: torch.Tensor | None) -> torch.Tensor:
        if table is None:
            return heads
        cosines, sines = table[self.positions, None].chunk(2, dim=-1)
        half = cosines.shape[-1]
        first, second, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
        return torch.cat([first * cosines - second * sines, second * cosines + first * sines, rest], dim=-1)


def _normalise(rows: torch.Tensor, norm: Norm | None) -> torch.Tensor:
    if norm is None:
        return rows
    if norm.centred:
        return functional.layer_norm(rows, rows.shape[-1:], norm.scale, norm.shift, norm.epsilon)
    return functional.rms_norm(rows, rows.shape[-1:], norm.scale, norm.epsilon)
