"""The transformer decoder that every family runs on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from gpu_workers.backends.interface import (
    Affine,
    Attention,
    Backend,
    CacheShape,
    Norm,
    Operations,
    Projection,
    Rows,
)
from gpu_workers.models.architecture import Architecture, Stored
from gpu_workers.models.checkpoint import Checkpoint


@dataclass(frozen=True)
class Layer:
    query_key_value: Any
    attention: Attention
    attention_output: Any
    mlp_input: Any
    mlp_output: Any


@dataclass(frozen=True)
class Decoder:
    embedding: Any
    positions: Any | None
    layers: list[Layer]
    head: Any
    # What rounding took from a head that was stored more finely than the back end holds it.
    head_remainder: Any | None
    parallel_residual: bool
    cache_shape: CacheShape

    def forward(self, operations: Operations[Rows, Any]) -> Rows:
        """The logits of the batch's output rows."""
        hidden = operations.embed(self.embedding)
        if self.positions is not None:
            hidden = operations.embed(self.positions, by_position=True, residual=hidden)
        for layer in self.layers:
            attended = operations.attention(operations.linear(hidden, layer.query_key_value), layer.attention)
            if layer is self.layers[-1]:
                # The cache is now complete, so only rows that give logits need go on.
                hidden, attended = operations.select_outputs(hidden), operations.select_outputs(attended)
            mixed = operations.linear(attended, layer.attention_output, residual=hidden)
            expanded = operations.linear(hidden if self.parallel_residual else mixed, layer.mlp_input)
            hidden = operations.linear(expanded, layer.mlp_output, residual=mixed)
        remainder = None if self.head_remainder is None else operations.linear(hidden, self.head_remainder)
        return operations.linear(hidden, self.head, residual=remainder)


class DecoderLoader:
    def __init__(self, architecture: Architecture, checkpoint: Checkpoint, backend: Backend) -> None:
        self._architecture = architecture
        self._layout = architecture.layout
        self._checkpoint = checkpoint
        self._pack = backend.pack
        self._dtype = backend.dtype
        self._rotary = architecture.rotary.table(architecture.context) if architecture.rotary else None

    def load(self, progress: Callable[[int, int], None]) -> Decoder:
        model, layout = self._architecture, self._layout
        vocabulary, hidden = range(model.vocabulary), model.hidden_size
        # Transformers ties the head when the config says so, but a stored head that differs wins.
        tied = model.tied and self._head_is_embedding()
        table = self._checkpoint.affine(layout.embedding if tied else layout.head, 0, vocabulary, hidden)
        final_norm = self._norm(layout.final_norm, 0, hidden)
        embedding = head = self._pack(Projection(table, final_norm))
        remainder = None
        if self._dtype not in (table.weight.dtype, torch.float32):
            # Final activations have huge outliers: without this, gpt2's logprobs are off by 0.8.
            lost = table.weight - table.weight.to(self._dtype).to(table.weight.dtype)
            remainder = self._pack(Projection(Affine(lost), final_norm))
        if not tied:
            embedding = self._pack(
                Projection(self._checkpoint.affine(layout.embedding, 0, vocabulary, hidden))
            )
        del table
        positions = layout.positions and self._pack(
            Projection(self._checkpoint.affine(layout.positions, 0, range(model.context), hidden))
        )
        layers = []
        for index in range(model.layers):
            layers.append(self._layer(index))
            progress(index + 1, model.layers)
        shape = CacheShape(model.layers, model.kv_heads, model.head_size)
        return Decoder(embedding, positions, layers, head, remainder, layout.mlp_norm is None, shape)

    def _head_is_embedding(self) -> bool:
        if not self._checkpoint.has(self._layout.head):
            return True
        model = self._architecture
        head, embedding = (
            self._checkpoint.affine(stored, 0, range(model.vocabulary), model.hidden_size)
            for stored in (self._layout.head, self._layout.embedding)
        )
        return head.bias is None and torch.equal(head.weight, embedding.weight)

    def _layer(self, index: int) -> Layer:
        model, layout = self._architecture, self._layout
        hidden, attended = model.hidden_size, model.query_heads * model.head_size

        def read(stored: Stored, outputs: int, inputs: int) -> Affine:
            return self._checkpoint.affine(stored, index, range(outputs), inputs)

        parts = [
            self._pair_halves(read(layout.query, attended, hidden)),
            self._pair_halves(read(layout.key, model.kv_heads * model.head_size, hidden)),
            read(layout.value, model.kv_heads * model.head_size, hidden),
        ]
        attention_norm = self._norm(layout.attention_norm, index, hidden)
        return Layer(
            self._pack(Projection(_join(parts), attention_norm)),
            Attention(
                layer=index,
                query_heads=model.query_heads,
                kv_heads=model.kv_heads,
                head_size=model.head_size,
                scale=model.scales[index],
                window=model.windows[index],
                rotary=self._rotary,
                query_norm=self._norm(layout.query_norm, index, model.head_size),
                key_norm=self._norm(layout.key_norm, index, model.head_size),
            ),
            self._pack(Projection(read(layout.attention_output, hidden, attended))),
            self._pack(
                Projection(
                    read(layout.activated, model.mlp_size, hidden),
                    self._norm(layout.mlp_norm, index, hidden) or attention_norm,
                    model.activation,
                    read(layout.multiplier, model.mlp_size, hidden) if layout.multiplier else None,
                )
            ),
            self._pack(Projection(read(layout.mlp_output, hidden, model.mlp_size))),
        )

    def _norm(self, stored: Stored | None, layer: int, width: int) -> Norm | None:
        if stored is None:
            return None
        scale, shift = self._checkpoint.norm_weights(stored, layer, width)
        return Norm(scale, shift, self._architecture.norm_epsilon, self._architecture.centred_norm)

    def _pair_halves(self, heads: Affine) -> Affine:
        """Reorders an interleaved rotary's dimensions, so that back ends need only one pairing."""
        rotary, size = self._architecture.rotary, self._architecture.head_size
        if rotary is None or not rotary.interleaved:
            return heads
        within = torch.tensor(
            [*range(0, rotary.size, 2), *range(1, rotary.size, 2), *range(rotary.size, size)]
        )
        order = (torch.arange(0, len(heads.weight), size)[:, None] + within).flatten()
        return Affine(heads.weight[order], None if heads.bias is None else heads.bias[order])


def _join(parts: list[Affine]) -> Affine:
    weight = torch.cat([part.weight for part in parts])
    if all(part.bias is None for part in parts):
        return Affine(weight)
    return Affine(
        weight, torch.cat([torch.zeros(len(p.weight)) if p.bias is None else p.bias for p in parts])
    )
