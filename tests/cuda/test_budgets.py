"""What can be known without a GPU, at real models' shapes: what compiles, and what a step costs."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from tests.cuda.absent_gpu import GPUS
from tests.cuda.marks import some_of
from tests.cuda.real_shapes import SHAPES

pytestmark = pytest.mark.slow
MATMUL_INSTRUCTIONS = {80: "mma.sync", 86: "mma.sync", 90: "wgmma.mma"}
# For the two layers of each shape, with the embedding and the head: without adapters, and with them.
GRAPH_LAUNCHES = {"llama-3-8b": (24, 44), "qwen3-30b-a3b": (34, 50), "qwen3.5-9b": (30, 52)}


@cache
def dry_run(capability, shape, *jobs):
    command = [sys.executable, "-m", "tests.cuda.dry_run", str(capability), shape, *jobs]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return json.loads(result.stdout)


def steps_of(shape):
    jobs = ["step_costs", "late_kernels", "graph_differences", "fusing_kernels"]
    return dry_run(90, shape, *jobs, *["busy_programs"] * shape.startswith("llama"))


@pytest.mark.parametrize(
    "case",
    some_of(
        [f"{shape} {capability}" for shape in SHAPES for capability in (80, 90)]
        + ["gemma-4-26b-a4b 86", "llama-3-8b-fp8 86"],
        "qwen3.5-35b-a3b 90",
        "gpt-oss-20b 80",
    ),
)
def test_every_kernel_compiles_with_no_spill_or_warning(case):
    shape, capability = case.split()
    capability = int(capability)
    built = dry_run(capability, shape, "compile_all")["compile_all"]
    assert {"fused_matmul", "attend_segments", "sample_tokens"} <= {one["kernel"] for one in built}
    assert [one for one in built if one["spilled_bytes"] or one["warnings"]] == []
    assert [one for one in built if one["shared_bytes"] > GPUS[capability].shared_bytes] == []
    # One instruction at every row count, or a row's bits could change with its batch.
    matmuls = [one for one in built if one["kernel"].endswith("_matmul")]
    assert all(one["instructions"] == [MATMUL_INSTRUCTIONS[capability]] for one in matmuls)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("shape", "capability"), [("qwen3-30b-a3b-nvfp4", 90), ("qwen3.5-9b", 80)])
def test_the_self_check_compiles(shape, capability):
    built = dry_run(capability, shape, "compile_self_check")["compile_self_check"]
    assert len(built) > 20 and all(one["shared_bytes"] <= GPUS[capability].shared_bytes for one in built)


@pytest.mark.parametrize(
    "shape", some_of(["llama-3-70b-on-8", "qwen3.5-35b-a3b", "gpt-oss-20b"], "qwen3.5-35b-a3b")
)
def test_the_self_check_takes_every_tiling(shape):
    assert dry_run(90, shape, "unchecked_tilings") == {"unchecked_tilings": []}


def test_one_long_context_fills_the_device():
    assert min(steps_of("llama-3-8b")["busy_programs"].values()) >= 128


@pytest.mark.exhaustive
def test_a_rank_of_a_large_group_spreads_its_small_share():
    programs = steps_of("llama-3-70b-on-8")["busy_programs"]
    assert programs["short turn"] >= 128 and programs["decode"] == 63 and programs["matmul"] >= 64


@pytest.mark.parametrize("shape", some_of(GRAPH_LAUNCHES, "llama-3-8b"))
def test_a_step_keeps_to_its_launches_and_waits_once(shape):
    costs = steps_of(shape)["step_costs"]
    # The batch and the sampler's inputs go up, and the tokens come down.
    sampled = {"copy": 3, "sample_tokens": 1, "wait": 1}
    assert costs["one row"] == sampled | {"graph": 1}
    assert costs["decode"] == costs["mixed"] == sampled | {"graph": 1, "fill_pending_tokens": 1}
    for graph, most in zip(("graph", "graph with adapters"), GRAPH_LAUNCHES[shape], strict=True):
        assert sum(costs[graph].values()) <= most and not costs[graph].keys() & {"wait", "copy"}
    # An eager step also follows each layer, once all is launched.
    assert costs["prefill"] == costs["graph"] | sampled | {"wait": 3}


@pytest.mark.parametrize("shape", some_of([name for name in SHAPES if name != "gpt2"], "llama-3-8b"))
def test_no_step_compiles_a_kernel_or_needs_what_a_graph_cannot_replay(shape):
    assert steps_of(shape)["late_kernels"] == steps_of(shape)["graph_differences"] == []
    assert steps_of(shape)["fusing_kernels"] == []
