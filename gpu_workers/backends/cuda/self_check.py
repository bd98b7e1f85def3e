"""Tries the kernels on this very device, on a small random model with the real one's kind of layer."""

from array import array
from dataclasses import dataclass, field, replace

import torch

from gpu_workers.backends.cuda.backend import CudaBackend
from gpu_workers.backends.cuda.executor import CudaExecutor
from gpu_workers.backends.cuda.inputs import DeviceBatch, InputBuffer
from gpu_workers.backends.cuda.matmul import MEDIUM_TILING_ROWS, SMALL_TILING_ROWS
from gpu_workers.backends.cuda.operations import CudaOperations
from gpu_workers.backends.cuda.sampler import CudaSampler
from gpu_workers.backends.interface import BatchLimits, Forward
from gpu_workers.backends.paged_attention import AttentionMetadata
from gpu_workers.backends.reference import ReferenceBackend
from gpu_workers.backends.reference_operations import ReferenceCache, ReferenceOperations
from gpu_workers.batch import Batch
from gpu_workers.distributed.group import TensorParallelGroup
from gpu_workers.kv_cache.spec import blocks_for
from gpu_workers.layers.operations import AttentionSpec, FusedLinear, Linear
from gpu_workers.models.architecture import Architecture, MLPConfig
from gpu_workers.models.decoder_loader import DecoderLoader
from gpu_workers.sampling import sampler as reference_sampler
from gpu_workers.sampling.interface import SamplerInput
from gpu_workers.weights.checkpoint import Checkpoint
from gpu_workers.weights.reader import WeightName

# Enough rows for the largest tiling; then the middle one, and a row alone.
_BATCH_SIZES = (MEDIUM_TILING_ROWS + 6, SMALL_TILING_ROWS + 6, 1)
_LENGTH = _BATCH_SIZES[0]
_VOCAB_SIZE = 272
# As a fraction of the largest value. Rounding to bf16 costs a few thousandths.
_TOLERANCE = 0.03


@dataclass
class SelfCheckResult:
    wrong_kernels: set[str] = field(default_factory=set)
    batch_invariant: bool = True


def run(device: torch.device, dtype: torch.dtype, real_model: Architecture) -> SelfCheckResult:
    backend, result = CudaBackend(device, dtype), SelfCheckResult()
    decoder = DecoderLoader(
        _small_model(real_model), _RandomCheckpoint(), backend, rank=0, num_ranks=1
    ).load()
    limits = BatchLimits(
        max_num_tokens=_LENGTH,
        max_num_logits=_LENGTH,
        vocab_size=_VOCAB_SIZE,
        max_model_len=_LENGTH,
        num_blocks=blocks_for(_LENGTH),
    )
    kv_cache = backend.allocate_kv_cache(decoder.kv_cache_spec, limits.num_blocks)

    inputs, whole = InputBuffer(limits, device), _last_tokens(_LENGTH)
    inputs.fill(whole)
    forward: Forward = decoder.forward
    logits = forward(_ComparingOperations(inputs.device_batch(), kv_cache, whole, result))
    if not _sampler_agrees(logits):
        result.wrong_kernels.add("sampling")

    executor, by_size = CudaExecutor(forward, kv_cache, limits, TensorParallelGroup()), []
    for size in _BATCH_SIZES:
        executor.forward(_last_tokens(size))
        by_size.append(executor.logits().clone())
    result.batch_invariant = all(torch.equal(part, by_size[0][-len(part) :]) for part in by_size)
    return result


def _small_model(real: Architecture) -> Architecture:
    layer, attention = real.layers[0], real.attention_layers[0]
    assert isinstance(layer.feed_forward, MLPConfig)
    attention = replace(
        attention,
        num_heads=attention.num_heads // attention.num_kv_heads,
        num_kv_heads=1,
        sliding_window=_LENGTH // 3 if any(one.sliding_window for one in real.attention_layers) else 0,
    )
    return replace(
        real,
        vocab_size=_VOCAB_SIZE,
        max_model_len=_LENGTH,
        hidden_size=144,
        layers=(
            replace(layer, mixer=attention, feed_forward=replace(layer.feed_forward, intermediate_size=208)),
        ),
    )


def _last_tokens(count: int) -> Batch:
    """The end of the one test sequence, whose blocks lie in reverse order."""
    batch, start = Batch(), _LENGTH - count
    batch.add_chunk(range(start, _LENGTH), start, reversed(range(blocks_for(_LENGTH))), num_logits=count)
    return batch


def _sampler_agrees(logits: torch.Tensor) -> bool:
    plain = SamplerInput(row=0, temperature=1.0, uniform=0.37, num_top_logprobs=2)
    inputs = [
        plain,
        replace(plain, row=1, temperature=0),
        replace(plain, row=2, top_k=40, top_p=0.8, repetition_penalty=1.3, history=array("i", range(99))),
    ]
    outputs = CudaSampler(len(inputs), logits.device).sample(logits, inputs)
    for params, output in zip(inputs, outputs, strict=True):
        expected = reference_sampler.sample(logits[params.row].cpu(), params)
        if output.token_id != expected.token_id or abs(output.logprob - expected.logprob) > 1e-3:
            return False
    return True


class _RandomCheckpoint(Checkpoint):
    def __init__(self) -> None:
        super().__init__([])
        self._generator = torch.Generator().manual_seed(0)

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator)

    def read_linear(self, name: WeightName, layer: int, outputs: range, num_inputs: int) -> Linear:
        weight = self._random(len(outputs), num_inputs) / num_inputs**0.5
        return Linear(weight.bfloat16(), self._random(len(outputs)) / 10)

    def read_tensor(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        return 1 + self._random(*shape) / 10


class _ComparingOperations(CudaOperations):
    """Gives each kernel's inputs to the reference too, and goes on from the reference's result."""

    def __init__(
        self, device_batch: DeviceBatch, kv_cache: torch.Tensor, batch: Batch, result: SelfCheckResult
    ) -> None:
        super().__init__(device_batch, kv_cache, TensorParallelGroup())
        self._result = result
        self._to_float32 = ReferenceBackend(torch.get_num_threads(), kv_cache.device).pack
        with kv_cache.device:
            self._reference = ReferenceOperations(
                AttentionMetadata(batch), ReferenceCache(list(kv_cache.float())), TensorParallelGroup()
            )

    def linear(
        self, rows: torch.Tensor, weight: FusedLinear, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        expected = self._reference.linear(rows.float(), self._to_float32(weight), residual)
        return self._compare("matmul", super().linear(rows, weight, residual), expected)

    def attention(self, qkv: torch.Tensor, spec: AttentionSpec) -> torch.Tensor:
        with qkv.device:
            expected = self._reference.attention(qkv, spec)
        return self._compare("attention", super().attention(qkv, spec), expected)

    def _compare(self, kernel: str, actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
        # Written so that NaN fails.
        if not (actual - expected).abs().max() <= _TOLERANCE * expected.abs().max():
            self._result.wrong_kernels.add(kernel)
        return expected.to(actual.dtype).contiguous()
