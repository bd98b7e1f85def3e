"""Two ways to put a Transformers model on the paged cache."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AttentionInterface, DynamicCache

from gpu_workers.backends.paging import Paging, TensorExecutor
from gpu_workers.block_pool import BLOCK_TOKENS

_ATTENTION_NAME = "tokenline"


class FallbackExecutor(TensorExecutor):
    """Caches take their shapes from the first keys and values that each layer gives."""

    def __init__(self, model: Any, blocks: int) -> None:
        super().__init__()
        self.model = model
        self._slots = blocks * BLOCK_TOKENS
        self._layers: list[list[torch.Tensor]] = []

    def caches(self) -> Iterator[torch.Tensor]:
        return (cache for pair in self._layers for cache in pair)

    def _write(self, layer: int, slots: torch.Tensor, *fresh: torch.Tensor) -> list[torch.Tensor]:
        """`fresh` is keys then values, each [1, head, row, size]."""
        if layer == len(self._layers):
            self._layers.append([new.new_empty(self._slots, new.shape[1], new.shape[3]) for new in fresh])
        for cache, new in zip(self._layers[layer], fresh, strict=True):
            cache[slots] = new[0].transpose(0, 1)
        return self._layers[layer]


class BatchedExecutor(FallbackExecutor):
    """For models that let their attention be replaced: the whole batch is one pass."""

    def compute(self, paging: Paging) -> torch.Tensor:
        self._paging, self._layer = paging, 0
        AttentionInterface.register(_ATTENTION_NAME, self._attend)
        self.model.set_attn_implementation(_ATTENTION_NAME)
        output = self.model(
            input_ids=paging.tokens[None],
            position_ids=paging.positions[None],
            use_cache=False,
            logits_to_keep=paging.output_rows,
        )
        logits: torch.Tensor = output.logits[0]
        return logits

    def _attend(
        self,
        module: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        *_: Any,
        **options: Any,
    ) -> tuple[torch.Tensor, None]:
        keys, values = self._write(self._layer, self._paging.written, key, value)
        kinds = getattr(module.config, "layer_types", None)
        slides = kinds is None or kinds[self._layer] == "sliding_attention"
        window = options.get("sliding_window", slides and getattr(module.config, "sliding_window", None))
        self._layer += 1
        scale = options.get("scaling") or query.shape[-1] ** -0.5
        queries = query[0].transpose(0, 1)
        return self._paging.attend(queries, keys, values, scale, window or 0, options.get("softcap"))[
            None
        ], None


class SerialExecutor(FallbackExecutor):
    """For the rest, such as those with ALiBi: each sequence in turn, on a copy of its pages."""

    def compute(self, paging: Paging) -> torch.Tensor:
        self.model.set_attn_implementation("eager")
        # Transformers renamed it.
        renamed = "cache" in inspect.signature(self.model.forward).parameters
        cache_argument, logits = "cache" if renamed else "past_key_values", []
        for rows, slots in paging.chunks:
            start = len(slots) - (rows.stop - rows.start)
            past = DynamicCache()
            for layer, pair in enumerate(self._layers if start else []):
                past.update(*(cache[slots[:start]].transpose(0, 1)[None] for cache in pair), layer)
            output = self.model(
                input_ids=paging.tokens[None, rows],
                attention_mask=torch.ones(1, len(slots), dtype=torch.long),
                use_cache=True,
                **{cache_argument: past},
            )
            for layer, held in enumerate(past.layers):
                self._write(layer, slots[start:], held.keys[:, :, start:], held.values[:, :, start:])
            wanted = paging.output_rows[(paging.output_rows >= rows.start) & (paging.output_rows < rows.stop)]
            logits.append(output.logits[0, wanted - rows.start])
        return torch.cat(logits)
