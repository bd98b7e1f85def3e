"""Every form of weight, through the matmul, the experts and the embedding."""

import pytest
import torch

from gpu_workers.backends.cuda.backend import CudaBackend
from gpu_workers.backends.cuda.tilings import MATMUL_ROW_LIMITS
from gpu_workers.backends.interface import CPU, BatchLimits
from gpu_workers.batch import Batch
from gpu_workers.distributed.group import TensorParallelGroup
from gpu_workers.kv_cache.spec import KVCacheSpec
from gpu_workers.layers.operations import FusedLinear, Linear, RouterSpec
from gpu_workers.layers.weight import MixedWeight, dense
from tests.cuda.marks import some_of
from tests.support.grouped_weights import FORMS, random_weight
from tokenline.errors import StartupError

pytestmark = pytest.mark.slow
NUM_OUTPUTS, NUM_INPUTS, NUM_ROWS = 37, 300, MATMUL_ROW_LIMITS[-1] + 3
ROWS = torch.randn(NUM_ROWS, NUM_INPUTS, generator=torch.Generator().manual_seed(0)).half().float()


def run(backend, forward, width, num_rows=NUM_ROWS):
    """`forward` takes the operations, and the first rows of ROWS."""
    batch = Batch()
    batch.add_chunk(range(num_rows), 0, [0, 1], num_logits=num_rows)
    limits = BatchLimits(NUM_ROWS, NUM_ROWS, width, 32, 2)
    executor = backend.make_eager_executor(
        lambda ops: forward(ops, ROWS[:num_rows]), KVCacheSpec(()), limits, TensorParallelGroup()
    )
    executor.forward(batch)
    return executor.logits()


def assert_close(actual, expected):
    assert (actual - expected).abs().max() < 2e-3 * expected.abs().max()


@pytest.mark.parametrize("form", FORMS)
def test_a_table_gives_exactly_its_values(form):
    backend, weight = CudaBackend(CPU, torch.float16), random_weight(form, NUM_OUTPUTS, NUM_INPUTS)
    table = backend.pack(FusedLinear(Linear(weight)))
    rows = run(backend, lambda ops, _: ops.embed(table, range(2, 2 + NUM_OUTPUTS)), NUM_INPUTS)
    assert torch.equal(rows[2:], weight.dequantize()[: NUM_ROWS - 2]) and not rows[:2].any()


@pytest.mark.parametrize("form", some_of(FORMS, "Q4_K", "NVFP4", "act-order", "FP8 by block"))
def test_a_gated_matmul_is_right_and_keeps_its_bits_in_every_tiling(form):
    backend = CudaBackend(CPU, torch.float16)
    gate, up = (random_weight(form, NUM_OUTPUTS, NUM_INPUTS, seed) for seed in range(2))
    packed = backend.pack(FusedLinear(Linear(gate), up_proj=Linear(up)))
    results = [
        run(backend, lambda ops, rows: ops.linear(rows, packed), NUM_OUTPUTS, num_rows)
        for num_rows in (NUM_ROWS, *MATMUL_ROW_LIMITS)
    ]
    assert_close(results[0], (ROWS @ gate.dequantize().T) * (ROWS @ up.dequantize().T))
    assert all(torch.equal(result, results[0][: len(result)]) for result in results)


def test_runs_of_outputs_may_differ_in_form():
    backend, bias = CudaBackend(CPU, torch.float16), torch.arange(50.0) / 50
    gate = MixedWeight((random_weight("Q4_K", 19, NUM_INPUTS), random_weight("Q6_K", 31, NUM_INPUTS)))
    up = MixedWeight((ROWS[:7] / 10, random_weight("act-order", 43, NUM_INPUTS)))
    packed = backend.pack(FusedLinear(Linear(gate, bias), up_proj=Linear(up, -bias), scale=0.5))
    result = run(backend, lambda ops, rows: ops.linear(rows, packed, residual=ROWS[:, 3:53]), 50)
    assert_close(result, (ROWS @ dense(gate).T + bias) * (ROWS @ dense(up).T - bias) / 2 + ROWS[:, 3:53])


@pytest.mark.parametrize("form", some_of(["MXFP4", "AWQ", "act-order"], "act-order"))
def test_each_expert_has_its_own_scales_and_order(form):
    backend = CudaBackend(CPU, torch.float16)
    ups = [random_weight(form, NUM_OUTPUTS, NUM_INPUTS, seed) for seed in range(3)]
    downs = [random_weight(form, 20, NUM_OUTPUTS, seed) for seed in range(3)]
    up, down = (backend.pack_experts([FusedLinear(Linear(one)) for one in some], 2) for some in (ups, downs))
    logits = ROWS[:, :3].contiguous()

    def forward(ops, rows):
        routing = ops.route(logits, RouterSpec(3, 2, "softmax", False, torch.ones(3)))
        return ops.experts_down(ops.experts_up(rows, up, routing), down, routing)

    weights = logits.softmax(1).scatter(1, logits.argmin(1, keepdim=True), 0)
    by_expert = [ROWS @ dense(one).T @ dense(other).T for one, other in zip(ups, downs, strict=True)]
    assert_close(run(backend, forward, 20), (torch.stack(by_expert, 2) * weights[:, None]).sum(2))


def test_experts_of_unlike_forms_are_refused():
    experts = [FusedLinear(Linear(weight)) for weight in (random_weight("AWQ", 8, 128), torch.zeros(8, 128))]
    with pytest.raises(StartupError, match="cannot run together"):
        CudaBackend(CPU, torch.float16).pack_experts(experts, 1)
