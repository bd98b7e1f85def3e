"""Tries the kernels on this very device, on a small random model with the real one's kind of layer."""

from array import array
from dataclasses import dataclass, field, replace

import torch

from gpu_workers.backends import reference_sampler
from gpu_workers.backends.cuda.backend import CudaBackend
from gpu_workers.backends.cuda.executor import CudaExecutor
from gpu_workers.backends.cuda.inputs import InputBuffer, Inputs
from gpu_workers.backends.cuda.operations import CudaOperations
from gpu_workers.backends.cuda.product import FEW_ROWS, SOME_ROWS
from gpu_workers.backends.cuda.sampler import Sampler
from gpu_workers.backends.interface import Affine, Attention, Capacity, Projection
from gpu_workers.backends.paging import Paging
from gpu_workers.backends.reference import ReferenceBackend, ReferenceOperations
from gpu_workers.batch import Batch, Draw
from gpu_workers.block_pool import blocks_for
from gpu_workers.group.collectives import Group
from gpu_workers.models.architecture import Architecture, Stored
from gpu_workers.models.checkpoint import Checkpoint
from gpu_workers.models.decoder_loader import DecoderLoader

# Enough rows for the largest tiling; then the middle one, and a row alone.
_ROWS = (SOME_ROWS + 6, FEW_ROWS + 6, 1)
_VOCABULARY = 272
# Of the largest value. Rounding to bf16 costs a few thousandths.
_TOLERANCE = 0.03


@dataclass
class Verdict:
    wrong: set[str] = field(default_factory=set)
    invariant: bool = True


class _RandomWeights(Checkpoint):
    def __init__(self) -> None:
        super().__init__([])
        self._generator = torch.Generator().manual_seed(0)

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator)

    def affine(self, stored: Stored, layer: int, outputs: range, inputs: int) -> Affine:
        weight = self._random(len(outputs), inputs) / inputs**0.5
        return Affine(weight.bfloat16(), self._random(len(outputs)) / 10)

    def norm_weights(self, stored: Stored, layer: int, width: int) -> tuple[torch.Tensor, None]:
        return 1 + self._random(width) / 10, None


class _Lockstep(CudaOperations):
    """Gives each kernel's inputs to the reference too."""

    def __init__(self, inputs: Inputs, cache: torch.Tensor, batch: Batch, verdict: Verdict) -> None:
        super().__init__(inputs, cache, Group())
        self._verdict = verdict
        self._widen = ReferenceBackend(torch.get_num_threads(), cache.device).pack
        with cache.device:
            self._reference = ReferenceOperations(Paging(batch), cache.float(), Group())

    def linear(
        self, rows: torch.Tensor, weight: Projection, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        expected = self._reference.linear(rows.float(), self._widen(weight), residual)
        return self._compare("product", super().linear(rows, weight, residual), expected)

    def attention(self, rows: torch.Tensor, attention: Attention) -> torch.Tensor:
        with rows.device:
            expected = self._reference.attention(rows, attention)
        return self._compare("attention", super().attention(rows, attention), expected)

    def _compare(self, kernel: str, got: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
        if not (got - expected).abs().max() <= _TOLERANCE * expected.abs().max():
            self._verdict.wrong.add(kernel)
        return expected.to(got.dtype).contiguous()


def check(device: torch.device, dtype: torch.dtype, real: Architecture) -> Verdict:
    length, group = _ROWS[0], real.query_heads // real.kv_heads
    sizes = replace(real, vocabulary=_VOCABULARY, context=length, hidden_size=144, mlp_size=208)
    window = length // 3 * any(real.windows)
    model = replace(sizes, query_heads=group, kv_heads=1, windows=(window,), scales=real.scales[:1])
    backend, verdict = CudaBackend(device, dtype), Verdict()
    decoder = DecoderLoader(model, _RandomWeights(), backend, 0, 1).load(lambda done, total: None)
    capacity = Capacity(length, length, _VOCABULARY, length, blocks_for(length))
    cache = backend.new_cache(decoder.cache_shape, capacity.blocks)

    def ending(rows: int) -> Batch:
        tokens, table = array("i", range(length - rows, length)), array("i", range(capacity.blocks))[::-1]
        return Batch(tokens, array("i", [0, rows, length - rows, 0]), table, array("i", range(rows)))

    inputs = InputBuffer(capacity, device)
    inputs.fill(ending(length))
    logits = decoder.forward(_Lockstep(inputs.views(), cache, ending(length), verdict))
    if not _samples_rightly(logits):
        verdict.wrong.add("sampling")

    executor, results = CudaExecutor(decoder.forward, cache, capacity, Group()), []
    for rows in _ROWS:
        executor.forward(ending(rows))
        results.append(executor.logits().clone())
    verdict.invariant = all(torch.equal(part, results[0][-len(part) :]) for part in results)
    return verdict


def _samples_rightly(logits: torch.Tensor) -> bool:
    plain = Draw(0, 1.0, 0, 1.0, 0.0, 0.37, 2, (), 1.0, 0.0, 0.0, None, 0)
    draws = [
        plain,
        plain._replace(row=1, temperature=0),
        plain._replace(row=2, top_k=40, top_p=0.8, repetition_penalty=1.3, history=array("i", range(99))),
    ]
    for draw, (token, logprob, _) in zip(draws, Sampler(3, logits.device).sample(logits, draws), strict=True):
        expected = reference_sampler.pick(logits[draw.row].cpu(), draw)
        if token != expected[0] or abs(logprob - expected[1]) > 1e-3:
            return False
    return True
