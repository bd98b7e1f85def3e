"""Lays one rank's part of an adapter out in one buffer, as kernels/lora.py reads it."""

import torch
from torch.nn import functional

from gpu_workers.backends.cuda.kernels.lora import NO_RANK, SITE_FIELDS, TILE_RANKS
from gpu_workers.layers.lora import LoraModule, LoraSite, LoraWeights, adapted_outputs

_ALIGNMENT = 16


def padded_rank(rank: int) -> int:
    return rank + -rank % TILE_RANKS


def pack_adapter(sites: list[LoraSite], adapter: LoraWeights, dtype: torch.dtype) -> torch.Tensor:
    """Bytes, on the host."""
    header = torch.zeros(max(1, len(sites)), len(SITE_FIELDS), dtype=torch.int64)
    pieces, end = [header.view(torch.uint8).flatten()], header.nbytes
    for index, site in enumerate(sites):
        if not (arrays := (_embedding_arrays if site.is_embedding else _linear_arrays)(site, adapter, dtype)):
            continue
        _, b, scales, _ = arrays
        fields = [len(scales), b.shape[1]]
        for array in arrays:
            fields.append(end)
            pieces.append(functional.pad(array.flatten().view(torch.uint8), [0, -array.nbytes % _ALIGNMENT]))
            end += len(pieces[-1])
        header[index] = torch.tensor(fields)
    return torch.cat(pieces)


def _padded(module: LoraModule, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Its a, and its scale for each rank."""
    rank = padded_rank(module.rank)
    return functional.pad(module.a.to(dtype), [0, 0, 0, rank - module.rank]), torch.full(
        (rank,), float(module.scale)
    )


def _embedding_arrays(site: LoraSite, adapter: LoraWeights, dtype: torch.dtype) -> list[torch.Tensor]:
    ((table,),) = site.origins
    if not (module := adapter.get(table.module)):
        return []
    a, scales = _padded(module, dtype)
    b = functional.pad(module.b.to(dtype), [0, len(a) - module.rank])
    return [a[:, table.rows.start : table.rows.stop].T, b, scales, torch.zeros(len(b), dtype=torch.int32)]


def _linear_arrays(site: LoraSite, adapter: LoraWeights, dtype: torch.dtype) -> list[torch.Tensor]:
    """The up projection's outputs follow the gate's."""
    origin = tuple(outputs for half in site.origins for outputs in half)
    if not (adapted := adapted_outputs(origin, adapter)):
        return []
    num_outputs, b_width = sum(len(part.rows) for part in origin), max(adapter[name].rank for name in adapted)
    b = torch.zeros(num_outputs, padded_rank(b_width), dtype=dtype)
    first_ranks = torch.full((num_outputs,), NO_RANK, dtype=torch.int32)
    all_a, all_scales = zip(*(_padded(adapter[name], dtype) for name in adapted), strict=True)
    first_rank = 0
    for (name, (outputs, rows)), a in zip(adapted.items(), all_a, strict=True):
        indices = torch.tensor(outputs)
        b[indices, : adapter[name].rank] = adapter[name].b[torch.tensor(rows)].to(dtype)
        first_ranks[indices] = first_rank
        first_rank += len(a)
    return [torch.cat(all_a), b, torch.cat(all_scales), first_ranks]
