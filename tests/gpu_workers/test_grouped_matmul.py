"""The matmuls of quantized weights, one at a time, against their dequantized values."""

from dataclasses import replace

import pytest
import torch

from gpu_workers.backends.cpu.backend import CpuBackend
from gpu_workers.backends.cpu.paths import numerics_of
from gpu_workers.backends.interface import BatchLimits
from gpu_workers.batch import Batch
from gpu_workers.distributed.group import TensorParallelGroup
from gpu_workers.kv_cache.spec import KVCacheSpec
from gpu_workers.layers.grouped_weight import PerGroup
from gpu_workers.layers.operations import ClampedSwiGLU, FusedLinear, Linear
from gpu_workers.layers.weight import concatenate, dense
from tests.support.engines import EVERY_CPU_PATH
from tests.support.grouped_weights import FORMS, random_weight

# No multiple of a panel, a block or a group.
OUTPUTS, INPUTS = 75, 299


def run(path, table, linear=None, threads=1):
    """Rows of `table`, through `linear` if there is one."""
    backend = CpuBackend(path, threads, None)
    entries, weight = backend.pack(FusedLinear(Linear(table))), linear and backend.pack(linear)

    def forward(ops):
        rows = ops.embed(entries, range(len(table)))
        return ops.linear(rows, weight) if weight else rows

    token_ids = list(range(len(table)))
    limits = BatchLimits(len(token_ids), len(token_ids), len(table), max_model_len=128, num_blocks=8)
    executor = backend.make_executor(forward, KVCacheSpec((), 0, ()), limits, TensorParallelGroup(0, 1))
    batch = Batch()
    batch.add_chunk(token_ids, 0, list(range(8)), num_logits=len(token_ids))
    executor.forward(batch)
    return executor.logits().clone()


def exact_rows(num_rows, num_inputs=INPUTS):
    """Rows that 8 bits hold exactly, in any order of inputs: nearly every block has the largest size."""
    generator = torch.Generator().manual_seed(0)
    rows = torch.randint(-127, 128, (num_rows, num_inputs), generator=generator)
    is_largest = torch.rand(rows.shape, generator=generator) < 0.7
    return (torch.where(is_largest, rows.sign() * 127, rows) / 64).bfloat16()


@pytest.mark.parametrize("form", FORMS)
def test_every_path_gives_the_dequantized_product(form):
    weight, rows = random_weight(form, OUTPUTS, INPUTS), exact_rows(23)
    expected = rows.double() @ weight.dequantize().double().T
    assert expected.std() > 0.5
    for path in EVERY_CPU_PATH:
        assert (run(path, rows, FusedLinear(Linear(weight))) - expected).abs().max() < 1e-4


@pytest.mark.parametrize("form", FORMS)
def test_a_row_has_the_same_bits_in_any_tile_and_on_any_path(form):
    linear = FusedLinear(Linear(random_weight(form, OUTPUTS, INPUTS)))
    rows = torch.randn(23, INPUTS, generator=torch.Generator().manual_seed(0)).bfloat16()
    by_numerics = {}
    for path in EVERY_CPU_PATH:
        products = by_numerics.setdefault(numerics_of(path), run(path, rows, linear))
        assert torch.equal(run(path, rows, linear, threads=3), products)
        for num_rows in range(1, 7):
            assert torch.equal(run(path, rows[:num_rows], linear), products[:num_rows])


@pytest.mark.parametrize("form", FORMS)
def test_an_embedding_gives_the_dequantized_weights(form):
    table = random_weight(form, OUTPUTS, INPUTS)
    entries = [run(path, table) for path in EVERY_CPU_PATH]
    assert (entries[0] - table.dequantize()).abs().max() < 1e-7
    assert all(torch.equal(one, entries[0]) for one in entries)


@pytest.mark.parametrize("form", [name for name, spec in FORMS.items() if "code_type" not in spec])
def test_the_largest_sums_do_not_overflow(form):
    weight = random_weight(form, 2, 256)
    extremes = torch.tensor([[0], [(1 << weight.bits) - 1]], dtype=torch.uint8)
    weight = replace(weight, codes=extremes.repeat(1, 256))
    rows = torch.tensor([[1.0] * 256, [-1.0] * 256, [1.0, 1.0, -1.0, -1.0] * 64]).bfloat16()
    for path in EVERY_CPU_PATH:
        products = run(path, rows, FusedLinear(Linear(weight)))
        assert (products - rows.float() @ weight.dequantize().T).abs().max() < 1e-4


@pytest.mark.parametrize("path", EVERY_CPU_PATH)
def test_an_outlier_costs_only_its_own_block_precision(path):
    weight, rows = random_weight("Q4_0", OUTPUTS, INPUTS), exact_rows(2)
    weight.codes[:, :32] = 8
    rows[0, 3], rows[1, 64:96] = 30_000, 0
    products = run(path, rows, FusedLinear(Linear(weight)))
    assert (products - rows.float() @ weight.dequantize().T).abs().max() < 1e-4


@pytest.mark.parametrize("path", EVERY_CPU_PATH)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row_and_no_other(path, value):
    linear, rows = FusedLinear(Linear(random_weight("Q4_K", OUTPUTS, INPUTS))), exact_rows(3)
    healthy = run(path, rows, linear)
    rows[1, 40] = value
    products = run(path, rows, linear)
    assert products[1].isnan().all() and torch.equal(products[::2], healthy[::2])


def test_outputs_of_different_forms_have_the_bits_that_they_have_alone():
    forms, rows = [("Q4_K", 70), ("Q4_K", 3), ("Q6_K", 9), ("act-order", 0), ("F16", 21)], exact_rows(7)
    parts = [random_weight(form, size, INPUTS, seed=size) for form, size in forms]
    parts.append(dense(parts[0]).bfloat16())
    bias = torch.arange(float(sum(map(len, parts))))
    weight = concatenate(parts)
    alone = torch.cat([run(EVERY_CPU_PATH[0], rows, FusedLinear(Linear(part))) for part in parts], dim=1)
    assert len(weight.parts) == 4
    assert torch.equal(run(EVERY_CPU_PATH[0], rows, FusedLinear(Linear(weight, bias))), alone + bias)
    chosen = torch.tensor([80, 2, 71, 100, 101])
    assert torch.equal(dense(weight[chosen]), dense(weight)[chosen])


@pytest.mark.parametrize("clamped", [None, ClampedSwiGLU(1.7, 0.8)])
def test_a_gate_has_the_same_bits_beside_its_up_proj_as_apart_from_it(clamped):
    gate_proj, up_proj = (random_weight("Q4_0", OUTPUTS, INPUTS, seed) for seed in (1, 2))
    in_other_form = replace(up_proj, scales=(PerGroup(up_proj.scales[0].values.float(), 32),))
    bias, activation = torch.linspace(-1, 1, OUTPUTS), "none" if clamped else "silu"
    beside, apart = (
        run(
            EVERY_CPU_PATH[0],
            exact_rows(7),
            FusedLinear(Linear(gate_proj), None, activation, Linear(up, bias), 0.5, clamped),
        )
        for up in (up_proj, in_other_form)
    )
    assert beside.std() > 0.1 and torch.equal(beside, apart)
