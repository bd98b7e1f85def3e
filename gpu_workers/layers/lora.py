"""What a LoRA adapter adds, and where. Loading fuses, reorders and shards modules, so weights say whose
outputs they hold."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch


@dataclass(frozen=True)
class ModuleOutputs:
    """Some of the rows of one module's weight. For an embedding, those are its entries."""

    # Transformers' name for it, without the outer modules.
    module: str
    rows: range


# For all of a weight's outputs, in order. Empty if it takes no adapter.
Origin = tuple[ModuleOutputs, ...]


class LoraSite(NamedTuple):
    """A matmul or an embedding, as a back end runs it."""

    # One, or those of a gate and what it gates.
    origins: tuple[Origin, ...]
    is_embedding: bool


@dataclass(frozen=True)
class LoraTarget:
    """A whole module. An embedding has an input for each entry."""

    num_outputs: int
    num_inputs: int
    is_embedding: bool = False


@dataclass(frozen=True)
class LoraTargets:
    by_module: dict[str, LoraTarget]
    # As in Architecture.
    renames: dict[str, str]


@dataclass(frozen=True, eq=False)
class LoraModule:
    """Adds scale b a x to a module's output."""

    # [rank, inputs] and [outputs, rank].
    a: torch.Tensor
    b: torch.Tensor
    scale: float
    is_embedding: bool = False

    @property
    def rank(self) -> int:
        return len(self.a)


# By module.
LoraWeights = Mapping[str, LoraModule]


def select_origin(origin: Origin, outputs: Iterable[int]) -> Origin:
    if not origin:
        return ()
    sources = [(part.module, row) for part in origin for row in part.rows]
    selected: list[ModuleOutputs] = []
    for module, row in map(sources.__getitem__, outputs):
        if selected and selected[-1].module == module:
            rows = selected[-1].rows
            step = row - rows[-1]
            if step > 0 and (len(rows) == 1 or step == rows.step):
                selected[-1] = ModuleOutputs(module, range(rows.start, row + 1, step))
                continue
        selected.append(ModuleOutputs(module, range(row, row + 1)))
    return tuple(selected)


def adapted_outputs(origin: Origin, adapter: LoraWeights) -> dict[str, tuple[list[int], list[int]]]:
    """For each module that the adapter has: its outputs in the weight, and their rows in the module."""
    found: dict[str, tuple[list[int], list[int]]] = {}
    start = 0
    for part in origin:
        if part.rows and part.module in adapter:
            outputs, rows = found.setdefault(part.module, ([], []))
            outputs += range(start, start + len(part.rows))
            rows += part.rows
        start += len(part.rows)
    return found
