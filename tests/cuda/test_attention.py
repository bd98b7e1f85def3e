"""Long contexts: a row has the same bits, whether one program folds its segments or each has its own."""

import random
from array import array

import numpy
import pytest
import torch

from gpu_workers.backends.cuda import attention_plan
from gpu_workers.backends.cuda.attention_plan import MAX_PIECES, ChunkColumns, PlanLimits, plan_attention
from gpu_workers.backends.cuda.backend import CudaBackend
from gpu_workers.backends.cuda.kernels.attention import SEGMENT_SIZE
from gpu_workers.backends.interface import CPU, BatchLimits
from gpu_workers.backends.reference import ReferenceBackend
from gpu_workers.batch import Batch
from gpu_workers.distributed.group import TensorParallelGroup
from gpu_workers.kv_cache.spec import KVCacheSpec, LayerCacheSpec, blocks_for
from gpu_workers.layers.operations import AttentionSpec
from tests.cuda.marks import some_of

LENGTH = 2 * SEGMENT_SIZE + 40
# Query heads for the one KV head, the head's size, the window, and whether it has sinks.
CASES = {
    "plain": (1, 16, 0, False),
    "window and sinks": (1, 24, SEGMENT_SIZE + 9, True),
    "grouped": (3, 16, 0, True),
    "wide heads": (1, 200, 60, False),
}


class OneLayer:
    def __init__(self, backend, case):
        num_heads, head_dim, window, has_sinks = CASES[case]
        sinks = torch.linspace(3, 8, num_heads) if has_sinks else None
        spec = AttentionSpec(
            0, num_heads, 1, head_dim, 2 / head_dim**0.5, window, None, None, None, sinks=sinks
        )
        self.qkv = torch.randn(LENGTH, (num_heads + 2) * head_dim, generator=torch.Generator().manual_seed(0))
        limits = BatchLimits(LENGTH, LENGTH, num_heads * head_dim, LENGTH, blocks_for(LENGTH))
        make = getattr(backend, "make_eager_executor", backend.make_executor)
        self._rows = self.qkv
        self.executor = make(
            lambda ops: ops.attention(self._rows, spec),
            KVCacheSpec((LayerCacheSpec(1, head_dim),)),
            limits,
            TensorParallelGroup(),
        )

    def attend(self, *chunks):
        """Each is a range of positions of the one sequence."""
        batch, table = Batch(), array("i", reversed(range(blocks_for(LENGTH))))
        for chunk in chunks:
            batch.add_chunk(chunk, chunk.start, table, num_logits=len(chunk))
        self._rows = self.qkv[list(batch.input_ids)]
        self.executor.forward(batch)
        return self.executor.logits().clone()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("case", some_of(CASES, "window and sinks"))
def test_decoding_and_short_chunks_have_the_bits_of_a_whole_prefill(case, monkeypatch):
    layer = OneLayer(CudaBackend(CPU, torch.float16), case)
    # With nothing rounded at the end, a sum in another order would show.
    monkeypatch.setattr("gpu_workers.backends.cuda.step_context.StepContext.dtype", torch.float32)
    for cache in layer.executor._cache.layers[0]:
        cache.fill_(torch.nan)
    whole = layer.attend(range(LENGTH))
    assert (whole - OneLayer(ReferenceBackend(1, CPU), case).attend(range(LENGTH))).abs().max() < 0.02

    edge = 2 * SEGMENT_SIZE
    chunks = [
        range(LENGTH - 1, LENGTH),
        range(edge - 3, edge + 4),
        range(SEGMENT_SIZE, SEGMENT_SIZE + 1),
        range(5, 6),
    ]
    expected = whole[[position for chunk in chunks for position in chunk]]
    assert torch.equal(layer.attend(*chunks), expected)
    assert layer.executor._inputs.on_device.attention.copy().popitem()[1].num_folds > 0
    # With room for one row's segments, the others are folded by their own programs.
    monkeypatch.setattr(attention_plan, "MAX_PIECES", 3)
    assert torch.equal(layer.attend(*chunks), expected)


@pytest.mark.parametrize("seed", range(30))
def test_a_plan_covers_each_visible_segment_of_each_row_once(seed):
    rng = random.Random(seed)
    limits = PlanLimits(rng.choice([1, 9, 64]), rng.choice([128, 2000]), rng.choice([300, 4096, 10**5]))
    window = rng.choice([0, 100, 4096])
    num_rows = numpy.array([rng.choice([1, 1, 1, 5, 130]) for _ in range(rng.randint(1, 40))])
    first_positions = numpy.array([rng.choice([0, 511, 512, rng.randrange(200_000)]) for _ in num_rows])
    first_rows = num_rows.cumsum() - num_rows
    items, folds = plan_attention(
        ChunkColumns(first_rows, num_rows, first_positions, first_rows), limits, window
    )
    assert (items[:, -1] >= 0).sum() <= MAX_PIECES

    segments, positions, partials = {}, {}, {}
    for first_row, count, first_position, _, first_segment, end_segment, first_partial in items.tolist():
        for offset in range(count):
            positions[first_row + offset] = first_position + offset
            if first_partial < 0:
                assert segments.setdefault(first_row + offset, range(first_segment, end_segment))
            else:
                assert first_partial + offset not in partials and first_partial + offset < limits.max_partials
                partials[first_partial + offset] = first_row + offset, first_segment
    for row, first_partial, stride, count in folds.tolist():
        owners, own_segments = zip(
            *(partials.pop(first_partial + stride * index) for index in range(count)), strict=True
        )
        assert set(owners) == {row} and row not in segments
        segments[row] = range(own_segments[0], own_segments[0] + count)
        assert own_segments == tuple(segments[row])
    expected = [
        start + offset
        for start, count in zip(first_positions, num_rows, strict=True)
        for offset in range(count)
    ]
    assert not partials and [positions[row] for row in range(len(positions))] == expected
    for row, position in positions.items():
        first_visible = max(0, position + 1 - window) if window else 0
        assert first_visible // SEGMENT_SIZE in segments[row] and position // SEGMENT_SIZE in segments[row]
