"""`tokenline bench`."""

import json

import pytest

from tests.support.processes import free_port, tokenline
from tokenline.bench.endpoint import Timing
from tokenline.bench.figures import figures_of


def test_figures_come_from_arrival_times():
    timings = [Timing(0.0, [1.0, 1.1, 1.2]), Timing(0.5, [3.5, 3.6, 4.0])]
    assert figures_of(timings, 3) == {
        "tokens_per_s": 1.5,
        "first_token_ms": 2000,
        "gap_p50_ms": 100,
        "gap_p99_ms": 400,
    }


def test_bench_gives_progress_a_table_and_json(toy_server):
    result = tokenline(
        "bench", "--url", f"{toy_server.url}/v1", "--runs=2", "--temperature=0.8", "--json", "single"
    )
    report = json.loads(result.stdout)
    assert report["model"] == toy_server.model
    single = report["workloads"]["single"]
    assert len(single["runs"]) == 2 and single["tokens_per_s"] > 0
    assert "single, run 2 of 2" in result.stderr and "first token, ms" in result.stderr


@pytest.mark.slow
def test_bench_says_what_is_wrong(toy_server):
    for arguments, cause in [
        (["--url", f"http://127.0.0.1:{free_port()}"], "Cannot reach"),
        (["--url", "localhost"], "--url must be"),
        (["--url", toy_server.url, "sprint"], "no workload sprint"),
        (["--url", toy_server.url, "--model=other", "--tokenizer", toy_server.model], "answered 404"),
    ]:
        result = tokenline("bench", *arguments)
        assert result.returncode == 1 and cause in result.stderr and "Traceback" not in result.stderr
