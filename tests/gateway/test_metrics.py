import json
import re
from collections import Counter
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException

from tests.support import triton
from tests.support.checkpoints import BROKEN_TOKEN
from tests.support.processes import Server, free_port
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]


def scrape(server):
    found = Counter()
    for family in text_string_to_metric_families(server.http.get("/metrics").text):
        for name, labels, value, *_ in family.samples:
            shown = [label for key, label in labels.items() if key != "worker"]
            found[":".join([name.removeprefix("tokenline_"), *shown])] += value
    return found


def test_metrics_count_what_happened_and_outlive_a_gateway(tiny_model, tmp_path):
    with Server(tmp_path, model=tiny_model, pause_after=0.5, kv_cache_tokens=20000) as server:
        for _ in range(2):
            server.client.generate(prompt=list(range(40)), max_tokens=50, ignore_eos=True)
        server.http.post("/v1/completions", json={"prompt": [BROKEN_TOKEN]})
        server.http.post("/v1/completions", json={"prompt": "a", "n": 0})
        wait_until(lambda: scrape(server)["cache_query_tokens_total"] == 81)
        expected = {
            "requests_total:completed": 2,
            "requests_total:failed": 1,
            "errors_total:generation_failed": 1,
            "errors_total:invalid_request": 1,
            "prompt_tokens_total": 81,
            "generated_tokens_total": 100,
            "first_token_seconds_count": 2,
            "first_token_seconds_bucket:60.0": 2,
        }
        now = scrape(server)
        assert {name: now[name] for name in expected} == expected
        assert (now["cache_hit_tokens_total"], now["cache_capacity_tokens"], now["backlog_requests"]) == (
            32,
            20000,
            0,
        )
        assert now["token_gap_seconds_count"] <= 98 and now["ready"] == now["stages:worker"] == 1

        for page in ("deploy/grafana.json", "deploy/kubernetes/gpu/autoscaler.yaml", "docs/monitoring.md"):
            used = set(re.findall(r"tokenline_(\w+)", (ROOT / page).read_text()))
            assert used and used <= {name.partition(":")[0] for name in now} | {
                "first_token_seconds",
                "token_gap_seconds",
            }
        assert json.loads((ROOT / "deploy/grafana.json").read_text())["panels"]

        server.signal(server.pid("gateway"))
        server.wait_until_whole()
        assert {name: scrape(server)[name] for name in expected} == expected

        long = {"prompt": "Hi", "max_tokens": 15000, "ignore_eos": True}
        server.client.submit(**long)
        wait_until(lambda: scrape(server)["pauses_total"] == 1)
        server.client.submit(**long, background=True)
        wait_until(
            lambda: (later := scrape(server))["generated_tokens_total"] and later["running_sequences"] == 1
        )
        gaps = scrape(server)["token_gap_seconds_count"]
        wait_until(lambda: scrape(server)["token_gap_seconds_count"] > gaps)
        server.signal(server.pid("worker"))
        wait_until(lambda: (later := scrape(server))["recoveries_total"] == later["backlog_requests"] == 1)


def test_a_failure_counts_once_over_http_and_grpc(tiny_model, tmp_path):
    inputs = triton.tensors(input_ids=[BROKEN_TOKEN], request_output_len=2)
    with Server(tmp_path, model=tiny_model, grpc_port=free_port()) as server:
        for route in ("/v1/completions", "/v1/requests"):
            server.http.post(route, json={"prompt": [BROKEN_TOKEN]})
        server.http.post("/v2/models/tensorrt_llm/generate", json={"input_ids": [BROKEN_TOKEN]})
        with triton.connect(server) as client:
            with pytest.raises(InferenceServerException, match="not finite"):
                client.infer("tensorrt_llm", inputs)
            results = triton.open_stream(client)
            client.async_stream_infer("tensorrt_llm", inputs)
            assert "not finite" in str(results.get(timeout=60))
        wait_until(lambda: scrape(server)["requests_total:failed"] == 5)
        assert scrape(server)["errors_total:generation_failed"] == 5


def test_metrics_count_guesses_and_preemptions(tiny_model, tmp_path):
    with Server(tmp_path, model=tiny_model, kv_cache_tokens=256) as server:
        # Every token is the same one, so every guess is right.
        body = {"max_tokens": 200, "temperature": 0, "logit_bias": {"50": 100}}
        server.client.generate(prompt=[50] * 8, **body)
        now = wait_until(
            lambda: (
                (found := scrape(server))["right_guesses_total"] > 150
                and not found["running_sequences"]
                and found
            )
        )
        assert now["right_guesses_total"] == now["guessed_tokens_total"] < 200
        assert now["preemptions_total"] == 0

        # Both start at once, and the cache cannot hold both to their ends.
        body = {"prompt": [[60], [61]], "max_tokens": 200, "ignore_eos": True, "seed": 1}
        server.http.post("/v1/completions", json=body).raise_for_status()
        wait_until(lambda: scrape(server)["preemptions_total"] >= 1)
