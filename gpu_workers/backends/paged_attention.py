"""Paged attention in plain PyTorch, for the reference back end and the fallback."""

from collections.abc import Callable

import torch

from gpu_workers.batch import Batch
from gpu_workers.kv_cache.spec import BLOCK_SIZE


class AttentionMetadata:
    """A batch as tensors, with the cache slot of each of its tokens."""

    def __init__(self, batch: Batch, in_window_blocks: bool = False) -> None:
        self.batch = batch
        self.input_ids = torch.tensor(batch.input_ids)
        self.logits_indices = torch.tensor(batch.logits_indices, dtype=torch.long)
        block_tables = torch.tensor(batch.window_tables if in_window_blocks else batch.block_tables)
        # For each chunk: its rows, and the slot of every position up to its end.
        self.chunks: list[tuple[slice, torch.Tensor]] = []
        positions, slot_mapping = [], []
        for chunk in batch.chunks():
            context = torch.arange(chunk.first_position + chunk.num_rows)
            blocks = block_tables[chunk.block_table_start + context // BLOCK_SIZE]
            slots = blocks * BLOCK_SIZE + context % BLOCK_SIZE
            self.chunks.append((slice(chunk.first_row, chunk.first_row + chunk.num_rows), slots))
            positions.append(context[chunk.first_position :])
            slot_mapping.append(slots[chunk.first_position :])
        self.positions = torch.cat(positions)
        self.slot_mapping = torch.cat(slot_mapping)


def paged_attention(
    metadata: AttentionMetadata,
    queries: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    scale: float,
    sliding_window: int,
    on_progress: Callable[[], None],
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """`queries` is [row, head, dimension]. Each cache is [slot, KV head, dimension].

    Unlike the rest of a layer, this work grows with the context, so each pass over it counts as progress.
    """
    outputs = []
    for rows, slots in metadata.chunks:
        window = sliding_window or len(slots)
        # Earlier slots may have been given to another sequence.
        first_visible = max(0, len(slots) - (rows.stop - rows.start) + 1 - window)
        distance = metadata.positions[rows, None] - torch.arange(first_visible, len(slots))
        masked, slots = (distance < 0) | (distance >= window), slots[first_visible:]
        by_kv_head = queries[rows].unflatten(1, (key_cache.shape[1], -1))
        scores = torch.einsum("rhqd,shd->hqrs", by_kv_head, key_cache[slots]) * scale
        on_progress()
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        scores = scores.masked_fill(masked, -torch.inf)
        probs = scores.softmax(-1)
        if sinks is not None:
            probs *= (scores.logsumexp(-1, keepdim=True) - sinks.view(*scores.shape[:2], 1, 1)).sigmoid()
        on_progress()
        outputs.append(torch.einsum("hqrs,shd->rhqd", probs, value_cache[slots]).flatten(1, 2))
        on_progress()
    return torch.cat(outputs)
