"""Tries the kernels on this very device, on a small random model with the real one's kinds of layer."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from gpu_workers.backends.cuda.backend import CudaBackend
from gpu_workers.backends.cuda.executor import CudaExecutor
from gpu_workers.backends.cuda.kernels.arithmetic import INTERPRETED
from gpu_workers.backends.cuda.kernels.attention import SEGMENT_SIZE
from gpu_workers.backends.cuda.matmul_operations import CudaRouting
from gpu_workers.backends.cuda.small_model import RandomCheckpoint, random_adapter, scaled_down, small_model
from gpu_workers.backends.cuda.tilings import MATMUL_ROW_LIMITS
from gpu_workers.backends.interface import BatchLimits
from gpu_workers.backends.reference import ReferenceBackend
from gpu_workers.backends.reference_operations import ReferenceRouting
from gpu_workers.batch import Batch
from gpu_workers.distributed.group import TensorParallelGroup
from gpu_workers.kv_cache.spec import blocks_for
from gpu_workers.models.architecture import Architecture
from gpu_workers.models.decoder_loader import DecoderLoader
from gpu_workers.sampling import sampler as reference_sampler
from gpu_workers.sampling.interface import SamplerInput

# One sequence is run whole, and then in these chunks: one for each smaller tiling, and a row alone.
LAST_CHUNKS = (*(limit + 2 for limit in reversed(MATMUL_ROW_LIMITS[:-1])), 1)
# On a GPU that takes the largest tiling, and the last row's segments are computed apart.
LENGTH = max(MATMUL_ROW_LIMITS[-1], sum(LAST_CHUNKS), 0 if INTERPRETED else SEGMENT_SIZE) + 6
_ADAPTER = 1
# As a fraction of the largest value. Rounding to bf16 costs a few thousandths.
_TOLERANCE = 0.03
# Two experts' scores can be so close that the kernel and the reference round them to another order.
_MAX_TIED_ROWS = 2


@dataclass
class SelfCheckResult:
    # By the operation that launches them.
    wrong_kernels: set[str] = field(default_factory=set)
    batch_invariant: bool = True


def run(
    device: torch.device, dtype: torch.dtype, real_model: Architecture, is_quantized: bool = False
) -> SelfCheckResult:
    model, result, alone = small_model(real_model, LENGTH), SelfCheckResult(), TensorParallelGroup()
    backends = CudaBackend(device, dtype), ReferenceBackend(torch.get_num_threads(), device)
    backends[0].gpu = scaled_down(backends[0].gpu, model, LENGTH)
    ours, reference = (
        DecoderLoader(model, RandomCheckpoint(is_quantized), one, 0, 1).load() for one in backends
    )
    limits, cache_spec = limits_for(model), ours.kv_cache_spec
    adapter, comparison = random_adapter(ours.lora_targets), _Comparison(result)

    expecting = backends[1].make_executor(
        lambda ops: reference.forward(comparison.record(ops)), cache_spec, limits, alone
    )
    expecting.adapters[_ADAPTER] = expecting.pack_adapter(adapter)
    expecting.forward(_chunk(0, LENGTH, model))

    executor = backends[0].make_eager_executor(
        lambda ops: ours.forward(comparison.check(ops)), cache_spec, limits, alone
    )
    executor.adapters[_ADAPTER] = executor.pack_adapter(adapter)
    comparison.is_checking = True
    executor.forward(_chunk(0, LENGTH, model))
    comparison.is_checking = False
    if not _sampler_agrees(executor):
        result.wrong_kernels.add("sampling")
    result.batch_invariant = torch.equal(
        logits_in_chunks(executor, model, ()), logits_in_chunks(executor, model, LAST_CHUNKS)
    )
    return result


def limits_for(model: Architecture) -> BatchLimits:
    num_blocks = blocks_for(LENGTH)
    return BatchLimits(LENGTH, LENGTH, model.vocab_size, LENGTH, num_blocks, num_blocks, num_state_slots=2)


def _chunk(start: int, end: int, model: Architecture) -> Batch:
    """Of the one test sequence, whose blocks lie in reverse order."""
    batch, tokens = Batch(), (position % model.vocab_size for position in range(start, end))
    batch.add_chunk(tokens, start, reversed(range(blocks_for(LENGTH))), num_logits=end - start)
    batch.window_tables.extend(range(blocks_for(LENGTH)))
    batch.state_slots.append(1)
    batch.adapter_handles.append(_ADAPTER)
    return batch


def logits_in_chunks(
    executor: CudaExecutor, model: Architecture, last_chunks: tuple[int, ...]
) -> torch.Tensor:
    parts, start = [], 0
    for size in (LENGTH - sum(last_chunks), *last_chunks):
        executor.forward(_chunk(start, start + size, model))
        parts.append(executor.logits().clone())
        start += size
    return torch.cat(parts)


def _sampler_agrees(executor: CudaExecutor) -> bool:
    plain = SamplerInput(row=0, temperature=1.0, uniform=0.37, num_top_logprobs=2)
    inputs = [
        plain,
        replace(plain, row=1, temperature=0, logit_bias=((7, 2.0),), grammar_bitmask=b"\xaa" * 64),
        replace(plain, row=2, top_k=40, top_p=0.8, repetition_penalty=1.3, history=array("i", range(99))),
        replace(plain, row=3, top_p=0.9, typical_p=0.7),
    ]
    for params, output in zip(inputs, executor.sample(inputs), strict=True):
        expected = reference_sampler.sample(executor.logits()[params.row].cpu(), params)
        tokens = [[one.token_id, *dict(one.top_logprobs)] for one in (output, expected)]
        if tokens[0] != tokens[1] or not abs(output.logprob - expected.logprob) < 1e-3:
            return False
    return True


class _Comparison:
    """Compares each operation's result with the reference's, and goes on from that, so no errors add up."""

    def __init__(self, result: SelfCheckResult) -> None:
        self.is_checking = False
        self._result = result
        self._expected: list[Any] = []
        self._is_routed_alike = torch.empty(0)

    def record(self, operations: Any) -> Any:
        return _Intercepted(operations, self._record)

    def check(self, operations: Any) -> Any:
        return _Intercepted(operations, self._check) if self.is_checking else operations

    def _record(self, operation: str, result: Any) -> Any:
        if isinstance(result, ReferenceRouting):
            # In order of id, as the kernels have them.
            experts, order = result.experts.sort(1)
            result = ReferenceRouting(experts, result.weights.gather(1, order))
        self._expected.append(result)
        return result

    def _check(self, operation: str, result: Any) -> Any:
        expected = self._expected.pop(0)
        if isinstance(result, CudaRouting):
            self._is_routed_alike = (result.pair_experts == expected.experts).all(1)
            if (~self._is_routed_alike).sum() > _MAX_TIED_ROWS:
                self._result.wrong_kernels.add(operation)
            self._compare(operation, result.pair_weights, expected.weights)
            return result
        self._compare(operation, result, expected)
        return expected.to(result.dtype).contiguous()

    def _compare(self, operation: str, actual: torch.Tensor, expected: torch.Tensor) -> None:
        errors = (actual - expected).abs()
        if operation in ("route", "experts_up", "experts_down"):
            errors = errors.view(len(self._is_routed_alike), -1) * self._is_routed_alike[:, None]
        # Written so that NaN fails.
        if not errors.max() <= _TOLERANCE * expected.abs().max():
            self._result.wrong_kernels.add(operation)


class _Intercepted:
    def __init__(self, operations: Any, on_result: Callable[[str, Any], Any]) -> None:
        self._operations = operations
        self._on_result = on_result

    def __getattr__(self, name: str) -> Callable[..., Any]:
        operation = getattr(self._operations, name)
        return lambda *arguments, **options: self._on_result(name, operation(*arguments, **options))
