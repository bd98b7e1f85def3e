"""Reads one rank's share of a checkpoint into a decoder."""

from collections.abc import Callable

import torch

from gpu_workers.backends.interface import Affine, Attention, Backend, CacheShape, Norm, Projection
from gpu_workers.backends.quantization import as_held
from gpu_workers.group.shares import divide, scaled
from gpu_workers.models.architecture import Architecture, Stored
from gpu_workers.models.checkpoint import Checkpoint
from gpu_workers.models.decoder import Decoder, Layer, Shares

# Back ends pad outputs to panels of about this many columns, so finer shares would gain nothing.
_UNIT = 64


def _shares(model: Architecture, rank: int, ranks: int) -> Shares:
    kv_heads = divide(model.kv_heads, ranks)
    return Shares(
        rank=rank,
        kv_heads=kv_heads,
        attended=scaled(kv_heads, model.query_heads // model.kv_heads * model.head_size),
        # The first ranks have the extra heads, so the last get the extra columns.
        hidden=divide(model.hidden_size, ranks, _UNIT, extras_last=True),
        mlp=divide(model.mlp_size, ranks, _UNIT, extras_last=True),
        vocabulary=divide(model.vocabulary, ranks, _UNIT, extras_last=True),
        positions=divide(model.context, ranks, _UNIT),
    )


class DecoderLoader:
    def __init__(
        self, model: Architecture, checkpoint: Checkpoint, backend: Backend, rank: int, ranks: int
    ) -> None:
        self._model = model
        self._layout = model.layout
        self._checkpoint = checkpoint
        self._backend = backend
        self._shares = _shares(model, rank, ranks)
        self._rotary = model.rotary.table(model.context).to(backend.device) if model.rotary else None

    def load(self, progress: Callable[[int, int], None]) -> Decoder:
        model, shares = self._model, self._shares
        embedding, head, remainder = self._vocabulary_tables()
        positions = None
        if self._layout.positions:
            table = self._read(self._layout.positions, 0, shares.positions, model.hidden_size)
            positions = self._backend.pack(Projection(table))
        layers = []
        for index in range(model.layers):
            layers.append(self._layer(index))
            progress(index + 1, model.layers)
        shape = CacheShape(model.layers, len(shares.kv_heads[shares.rank]), model.head_size)
        return Decoder(
            shares, embedding, positions, layers, head, remainder, self._layout.mlp_norm is None, shape
        )

    def _read(self, stored: Stored, layer: int, outputs: list[range], inputs: int) -> Affine:
        return self._checkpoint.affine(stored, layer, outputs[self._shares.rank], inputs)

    def _vocabulary_tables(self) -> tuple[object, object, object | None]:
        model, layout, pack, dtype = self._model, self._layout, self._backend.pack, self._backend.dtype
        head = table = self._read(layout.embedding, 0, self._shares.vocabulary, model.hidden_size)
        # As in Transformers, a stored head that differs from the embedding wins over the config.
        if not model.tied or self._checkpoint.has(layout.head):
            head = self._read(layout.head, 0, self._shares.vocabulary, model.hidden_size)
        norm = self._norm(layout.final_norm, 0, model.hidden_size)
        packed_head = pack(Projection(head, norm))
        same = head is table or (model.tied and torch.equal(head.weight, table.weight))
        remainder = None
        if dtype != torch.float32 and head.weight.dtype not in (dtype, torch.bfloat16):
            # Final activations have huge outliers: without this, gpt2's logprobs are off by 0.8.
            lost = head.weight - as_held(head.weight, dtype)
            remainder = pack(Projection(Affine(lost), norm))
        return packed_head if same else pack(Projection(table)), packed_head, remainder

    def _layer(self, index: int) -> Layer:
        model, layout, shares, pack = self._model, self._layout, self._shares, self._backend.pack
        hidden, kv_columns = model.hidden_size, scaled(shares.kv_heads, model.head_size)
        parts = [
            self._pair_halves(self._read(layout.query, index, shares.attended, hidden)),
            self._pair_halves(self._read(layout.key, index, kv_columns, hidden)),
            self._read(layout.value, index, kv_columns, hidden),
        ]
        attention = Attention(
            layer=index,
            query_heads=len(shares.attended[shares.rank]) // model.head_size,
            kv_heads=len(shares.kv_heads[shares.rank]),
            head_size=model.head_size,
            scale=model.scales[index],
            window=model.windows[index],
            rotary=self._rotary,
            query_norm=self._norm(layout.query_norm, index, model.head_size),
            key_norm=self._norm(layout.key_norm, index, model.head_size),
        )
        attention_norm = self._norm(layout.attention_norm, index, hidden)
        mlp_input = Projection(
            self._read(layout.activated, index, shares.mlp, hidden),
            self._norm(layout.mlp_norm, index, hidden) or attention_norm,
            model.activation,
            self._read(layout.multiplier, index, shares.mlp, hidden) if layout.multiplier else None,
        )
        return Layer(
            pack(Projection(_join(parts), attention_norm)),
            attention,
            pack(
                Projection(
                    self._read(layout.attention_output, index, shares.hidden, shares.attended[-1].stop)
                )
            ),
            pack(mlp_input),
            pack(Projection(self._read(layout.mlp_output, index, shares.hidden, model.mlp_size))),
        )

    def _norm(self, stored: Stored | None, layer: int, width: int) -> Norm | None:
        if stored is None:
            return None
        scale, shift = self._checkpoint.norm_weights(stored, layer, width)
        device = self._backend.device
        shift = None if shift is None else shift.to(device)
        return Norm(scale.to(device), shift, self._model.norm_epsilon, self._model.centred_norm)

    def _pair_halves(self, heads: Affine) -> Affine:
        """Reorders an interleaved rotary's dimensions, so that back ends need only one pairing."""
        rotary, size = self._model.rotary, self._model.head_size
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
