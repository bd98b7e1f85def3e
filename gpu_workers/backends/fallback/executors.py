"""Two ways to put a Transformers model on the paged KV cache."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AttentionInterface, DynamicCache

from gpu_workers.backends.fallback.precision import has_bf16_instructions
from gpu_workers.backends.paged_attention import AttentionMetadata, paged_attention
from gpu_workers.backends.torch_base import TorchExecutor
from gpu_workers.kv_cache.spec import BLOCK_SIZE

_ATTENTION_NAME = "tokenline"


def cache_argument(model: Any) -> str:
    """The name under which a model takes its KV cache, which differs among Transformers' versions."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


class FallbackExecutor(TorchExecutor):
    """Each layer's cache takes its shape from the first keys and values that the layer gives."""

    def __init__(self, model: Any, num_blocks: int) -> None:
        super().__init__()
        self.model = model
        self._num_slots = num_blocks * BLOCK_SIZE
        self._layer_caches: list[tuple[torch.Tensor, torch.Tensor]] = []

    def watch_modules(self) -> None:
        """Counts each module that has a weight matrix as progress. The hooks stay for the model's life."""
        for module in self.model.modules():
            if any(parameter.dim() > 1 for parameter in module.parameters(recurse=False)):
                module.register_forward_pre_hook(lambda *_: self.report_progress())

    def kv_caches(self) -> Iterator[torch.Tensor]:
        return (cache for pair in self._layer_caches for cache in pair)

    def _write_cache(
        self, layer: int, slots: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """`keys` and `values` are [1, head, row, dimension]. Returns the layer's two caches."""
        keys, values = keys[0].transpose(0, 1), values[0].transpose(0, 1)
        if layer == len(self._layer_caches):
            key_cache = keys.new_empty(self._num_slots, *keys.shape[1:])
            value_cache = values.new_empty(self._num_slots, *values.shape[1:])
            self._layer_caches.append((key_cache, value_cache))
        key_cache, value_cache = self._layer_caches[layer]
        key_cache[slots] = keys
        value_cache[slots] = values
        return key_cache, value_cache


class BatchedExecutor(FallbackExecutor):
    """For models that let their attention be replaced: the whole batch is one pass."""

    def compute_logits(self, metadata: AttentionMetadata) -> torch.Tensor:
        self._metadata, self._next_layer = metadata, 0
        AttentionInterface.register(_ATTENTION_NAME, self._attend)
        self.model.set_attn_implementation(_ATTENTION_NAME)
        output = self.model(
            input_ids=metadata.input_ids[None],
            position_ids=metadata.positions[None],
            use_cache=False,
            logits_to_keep=metadata.logits_indices,
        )
        logits: torch.Tensor = output.logits[0].float()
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
        layer = self._next_layer
        self._next_layer += 1
        model_dtype = query.dtype
        # Without those instructions, attention's products are tens of times slower in bf16.
        dtype = model_dtype if has_bf16_instructions() else torch.float32
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
        key_cache, value_cache = self._write_cache(layer, self._metadata.slot_mapping, key, value)
        output = paged_attention(
            self._metadata,
            query[0].transpose(0, 1),
            key_cache,
            value_cache,
            scale=options.get("scaling") or query.shape[-1] ** -0.5,
            sliding_window=options.get("sliding_window", _configured_window(module.config, layer)) or 0,
            on_progress=self.report_progress,
            softcap=options.get("softcap"),
        )
        return output[None].to(model_dtype), None


def _configured_window(config: Any, layer: int) -> int | None:
    layer_types = getattr(config, "layer_types", None)
    if layer_types is not None and layer_types[layer] != "sliding_attention":
        return None
    return getattr(config, "sliding_window", None)


class SerialExecutor(FallbackExecutor):
    """For the rest, such as those with ALiBi: each sequence in turn, on a copy of its blocks."""

    def compute_logits(self, metadata: AttentionMetadata) -> torch.Tensor:
        self.model.set_attn_implementation("eager")
        cache_name, logits = cache_argument(self.model), []
        for rows, slots in metadata.chunks:
            num_cached = len(slots) - (rows.stop - rows.start)
            past = self._copy_of_cache(slots[:num_cached])
            output = self.model(
                input_ids=metadata.input_ids[None, rows],
                attention_mask=torch.ones(1, len(slots), dtype=torch.long),
                use_cache=True,
                **{cache_name: past},
            )
            for layer, cached in enumerate(past.layers):
                new_keys, new_values = cached.keys[:, :, num_cached:], cached.values[:, :, num_cached:]
                self._write_cache(layer, slots[num_cached:], new_keys, new_values)
            indices = metadata.logits_indices
            in_chunk = indices[(indices >= rows.start) & (indices < rows.stop)]
            logits.append(output.logits[0, in_chunk - rows.start])
        return torch.cat(logits).float()

    def _copy_of_cache(self, slots: torch.Tensor) -> Any:
        past = DynamicCache()
        if len(slots):
            for layer, (key_cache, value_cache) in enumerate(self._layer_caches):
                keys, values = key_cache[slots].transpose(0, 1), value_cache[slots].transpose(0, 1)
                past.update(keys[None], values[None], layer)
        return past
