"""Lays one rank's part of an adapter out in bf16, as native/lora.h reads it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from gpu_workers.backends.cpu.allocation import lazy_zeros
from gpu_workers.backends.cpu.panels import STRIP_COLUMNS, interleave_panels, round_up
from gpu_workers.layers.lora import LoraModule, LoraSite, LoraWeights, adapted_outputs

_NO_SITE = (0, 0, 0, 0)


@dataclass(frozen=True)
class PackedAdapter:
    native: Any
    # It holds bare addresses into these.
    tensors: tuple[torch.Tensor, ...]


class _Part(NamedTuple):
    """What one module adds to one half of a site."""

    name: str
    half: int
    outputs: list[int]
    b: torch.Tensor


def pack_adapter(kernels: Any, sites: list[LoraSite], adapter: LoraWeights) -> PackedAdapter:
    packer = _AdapterPacker(adapter)
    table = torch.tensor([packer.add(site) for site in sites], dtype=torch.int32).flatten()
    # In pages of its own, so that eviction gives them back.
    lines = lazy_zeros((packer.num_lines, STRIP_COLUMNS), torch.int32)
    torch.cat(packer.lines, out=lines)
    tensors = lines, torch.cat(packer.scales), table, torch.cat(packer.b_strips).int().flatten()
    return PackedAdapter(kernels.LoraAdapter(*tensors), tensors)


class _AdapterPacker:
    def __init__(self, adapter: LoraWeights) -> None:
        self._adapter = adapter
        # A rank may have no part of an adapter, and still needs something to join.
        self.lines = [torch.zeros(0, STRIP_COLUMNS, dtype=torch.int32)]
        self.scales = [torch.zeros(0)]
        self.b_strips = [torch.zeros(0, 3, dtype=torch.int64)]
        self.num_lines = self._num_scales = self._num_b_strips = 0

    def add(self, site: LoraSite) -> tuple[int, int, int, int]:
        """Returns the fields of a LoraAdapter::Site."""
        if site.is_embedding:
            ((table,),) = site.origins
            if not (table.rows and (module := self._adapter.get(table.module))):
                return _NO_SITE
            own = LoraModule(module.a[:, table.rows.start : table.rows.stop], module.b, module.scale)
            part = _Part(table.module, 0, list(range(len(module.b))), module.b)
            return self._add_modules({table.module: own}, [part], (1, len(module.b)))
        parts = [
            _Part(name, half, outputs, self._adapter[name].b[rows])
            for half, origin in enumerate(site.origins)
            for name, (outputs, rows) in adapted_outputs(origin, self._adapter).items()
        ]
        if not parts:
            return _NO_SITE
        shape = len(site.origins), sum(len(part.rows) for part in site.origins[0])
        return self._add_modules({part.name: self._adapter[part.name] for part in parts}, parts, shape)

    def _add_modules(
        self, modules: dict[str, LoraModule], parts: list[_Part], shape: tuple[int, int]
    ) -> tuple[int, int, int, int]:
        """`shape` is the site's halves, and the outputs of each."""
        ranks, end = {}, 0
        for name, module in modules.items():
            # Each starts a pair, so that its sums are the same whichever modules a rank has beside it.
            ranks[name] = slice(end, end + module.rank)
            end += round_up(module.rank, 2)
        num_inputs = next(iter(modules.values())).a.shape[1]
        a = torch.zeros(round_up(end, STRIP_COLUMNS), round_up(num_inputs, 2), dtype=torch.bfloat16)
        scales = torch.zeros(len(a))
        for name, module in modules.items():
            a[ranks[name], :num_inputs], scales[ranks[name]] = module.a, module.scale
        site = self.num_lines, len(a) // STRIP_COLUMNS, self._num_scales, self._num_b_strips
        self._add_lines(_to_strips(a).flatten(0, 1))
        self.scales.append(scales)
        self._num_scales += len(scales)
        self._add_b(parts, ranks, (*shape, end))
        return site

    def _add_b(self, parts: list[_Part], ranks: dict[str, slice], shape: tuple[int, int, int]) -> None:
        b = torch.zeros(shape, dtype=torch.bfloat16)
        is_used = torch.zeros(shape, dtype=torch.bool)
        for part in parts:
            outputs = torch.tensor(part.outputs)
            b[part.half, outputs, ranks[part.name]] = part.b.bfloat16()
            is_used[part.half, outputs, ranks[part.name]] = True
        # [strip, pair]. A strip keeps every pair from its first in use to its last.
        is_used = interleave_panels(list(is_used[..., ::2])).unflatten(0, (-1, STRIP_COLUMNS)).any(1)
        is_kept = (is_used.cumsum(1) > 0) & (is_used.flip(1).cumsum(1).flip(1) > 0)
        num_pairs = is_kept.sum(1)
        first_lines = self.num_lines + num_pairs.cumsum(0) - num_pairs
        self.b_strips.append(torch.stack([first_lines, is_kept.int().argmax(1), num_pairs], dim=1))
        self._num_b_strips += len(num_pairs)
        self._add_lines(_to_strips(interleave_panels(list(b)))[is_kept])

    def _add_lines(self, lines: torch.Tensor) -> None:
        self.lines.append(lines)
        self.num_lines += len(lines)


def _to_strips(weight: torch.Tensor) -> torch.Tensor:
    """From bf16 [column, input] to [strip, pair of inputs, column]."""
    return weight.view(torch.int32).view(-1, STRIP_COLUMNS, weight.shape[1] // 2).transpose(1, 2)
