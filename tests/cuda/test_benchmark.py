"""The GPU benchmark, without a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu.__main__ import PARTS
from benchmarks.gpu.supervisor import END_OF_PART, run_parts

ROOT = Path(__file__).parents[2]
FAULTY_PARTS = f"""
import os, signal, sys
for part in sys.argv[1:]:
    print("some library's chatter")
    print('{{"began": true}}', flush=True)
    if part == "crashes":
        os.kill(os.getpid(), signal.SIGKILL)
    if part == "hangs":
        signal.pause()
    print({END_OF_PART!r}, flush=True)
"""


def json_lines(*arguments, exit_code=0, **variables):
    command, environment = [sys.executable, *map(str, arguments)], os.environ | variables
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == exit_code, result.stdout + result.stderr
    return list(map(json.loads, result.stdout.splitlines()))


@pytest.mark.slow
def test_the_benchmark_has_a_dry_run_that_needs_no_server_library(tmp_path):
    absent = ["zmq", "redis", "pydantic", "pydantic_core", "msgpack", "llguidance", "fastapi", "gguf"]
    absent += [f"gpu_workers.backends.cpu._{path}" for path in ("portable", "avx2", "avx512f", "avx512")]
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules |= dict.fromkeys({absent})")
    file = tmp_path / "results.jsonl"
    variables = {"HF_HUB_OFFLINE": "1", "PYTHONPATH": f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}"}
    results = json_lines("-m", "benchmarks.gpu", "--dry-run", "-o", file, **variables)
    assert results == list(map(json.loads, file.read_text().splitlines()))
    assert tuple(dict.fromkeys(result["part"] for result in results)) == PARTS

    assert sum(result.get("passed", False) for result in results) == 7
    parts_with_aims = {result["part"] for result in results if "aim" in result}
    assert parts_with_aims == {*(part for part in PARTS if "speed" in part), "host_time"} - {
        "eager_speed",
        "sampling_speed",
        "transformers_speed",
    }


@pytest.mark.slow
def test_the_benchmark_says_once_that_there_is_no_gpu():
    (result,) = json_lines("-m", "benchmarks.gpu", exit_code=1)
    assert "there is no GPU" in result["error"]


def outcomes(parts, **limits):
    results = run_parts([sys.executable, "-S", "-c", FAULTY_PARTS], parts, **limits)
    return [(result["part"], result.get("error", "began")) for result in results]


def test_the_benchmark_keeps_what_a_crashed_part_reported_and_carries_on():
    assert outcomes(["first", "crashes", "last"], seconds=600, part_seconds=600) == [
        ("first", "began"),
        ("crashes", "began"),
        ("crashes", "its process ended with code -9"),
        ("last", "began"),
    ]


@pytest.mark.slow
def test_the_benchmark_stops_a_hung_part_and_carries_on():
    *_, stopped, last = outcomes(["hangs", "last"], seconds=600, part_seconds=3)
    assert (stopped, last) == (("hangs", "stopped: out of time"), ("last", "began"))


def test_the_benchmark_ends_at_its_deadline_and_names_what_it_left():
    *_, stopped, last = outcomes(["hangs", "last"], seconds=0.2, part_seconds=600)
    assert (stopped, last) == (("hangs", "stopped: out of time"), ("last", "not run: out of time"))
