"""What can be known of a real GPU without one: the kernels compile, and its benchmark runs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# The least that any GPU from sm_80 on gives one program.
SHARED_MEMORY = 99 * 1024


def json_lines(*arguments, **variables):
    command, environment = [sys.executable, *arguments], os.environ | variables
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    return list(map(json.loads, result.stdout.splitlines()))


@pytest.mark.parametrize(("generation", "instruction"), [("80", "mma.sync"), ("90", "wgmma.mma")])
def test_every_kernel_compiles(generation, instruction):
    built = json_lines("-m", "tests.cuda.compile_kernels", generation, TRITON_INTERPRET="0")
    assert {one["kernel"] for one in built} == {"normalise", "multiply", "rotate_and_store", "attend", "pick"}
    assert all(one["bytes"] and one["shared"] <= SHARED_MEMORY for one in built)
    # One instruction at every row count, or a row's bits could change with its batch.
    assert all(one["products"] == [instruction] for one in built if one["kernel"] == "multiply")


def test_the_gpu_benchmark_has_a_dry_run_that_needs_no_server_library():
    absent = ["zmq", "redis", "pydantic", "pydantic_core", "msgpack", "llguidance", "fastapi"]
    absent += [f"gpu_workers.backends.cpu._{path}" for path in ("portable", "avx2", "avx512f", "avx512")]
    code = f"import runpy, sys; sys.modules |= dict.fromkeys({absent}); "
    code += "runpy.run_module('benchmarks.gpu', run_name='__main__')"
    *checks, speed = json_lines("-c", code, "--dry-run", HF_HUB_OFFLINE="1")
    assert [check["passed"] for check in checks] == [True] * 4
    assert speed["tokens_per_s_at_batch_1"].keys() >= {"tokenline", "transformers", "limit"}
