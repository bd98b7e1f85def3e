import json
import re
from pathlib import Path

import pytest
from tritonclient.utils import InferenceServerException

from tests.support import triton
from tests.support.metrics import growth, scrape, wait_for_worker_counters
from tests.support.toy_worker import BROKEN_TOKEN
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]


@pytest.fixture
def server(small_cache_server):
    return small_cache_server


def test_metrics_count_what_happened_and_outlive_a_gateway(server):
    wait_for_worker_counters(server)
    before = scrape(server)
    for _ in range(2):
        server.client.generate(prompt=list(range(100, 140)), max_tokens=50, ignore_eos=True)
    assert server.http.post("/v1/completions", json={"prompt": [BROKEN_TOKEN]}).status_code == 500
    assert server.http.post("/v1/completions", json={"prompt": "a", "n": 0}).status_code == 400
    wait_until(lambda: growth(server, before)["cache_query_tokens_total"] == 81)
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
    grown = growth(server, before)
    assert {name: grown[name] for name in expected} == expected
    assert grown["cache_hit_tokens_total"] == 32 and grown["token_gap_seconds_count"] <= 98
    gauges = {"cache_capacity_tokens": 256, "backlog_requests": 0, "ready": 1, "stages:worker": 1}
    assert gauges.items() <= scrape(server).items()

    killed = server.pid("gateway")
    server.signal(killed)
    wait_until(lambda: [stage["pid"] for stage in server.stages("gateway")] != [killed])
    server.wait_until_whole()
    grown = growth(server, before)
    assert {name: grown[name] for name in expected} == expected


def test_dashboards_and_docs_name_only_metrics_that_exist(server):
    # There is no sample of errors until there has been one.
    assert server.http.post("/v1/completions", json={}).status_code == 400
    names = {name.partition(":")[0] for name in scrape(server)}
    histograms = {name.removesuffix("_bucket") for name in names if name.endswith("_bucket")}
    for page in ("deploy/grafana.json", "deploy/kubernetes/gpu/autoscaler.yaml", "docs/monitoring.md"):
        used = set(re.findall(r"tokenline_(\w+)", (ROOT / page).read_text()))
        assert used and used <= names | histograms
    assert json.loads((ROOT / "deploy/grafana.json").read_text())["panels"]


def test_metrics_count_pauses_token_gaps_and_recoveries(server):
    before, body = scrape(server), {"prompt": "Hi", "max_tokens": 20}
    with server.steps.held():
        unread = server.client.submit(**body)
        wait_until(lambda: growth(server, before)["pauses_total"] == 1)
        server.wait_for_sequences(0)

        running = server.client.submit(**body, background=True)
        for tokens in (1, 2, 3):
            server.steps.allow(1)
            wait_until(lambda tokens=tokens: growth(server, before)["generated_tokens_total"] == tokens)
            assert growth(server, before)["token_gap_seconds_count"] == tokens - 1
        wait_until(lambda: scrape(server)["running_sequences"] == 1)

        assert growth(server, before)["recoveries_total"] == 0
        server.signal(server.pid("worker"))
        wait_until(lambda: growth(server, before)["recoveries_total"] == 1)
        assert scrape(server)["backlog_requests"] == 1
        for request_id in (unread, running):
            server.client.cancel(request_id)
    server.wait_until_whole()


def test_a_failure_counts_once_over_http_and_grpc(server):
    before = scrape(server)
    for route, body, status in [
        ("/v1/completions", {"prompt": [BROKEN_TOKEN]}, 500),
        ("/v1/requests", {"prompt": [BROKEN_TOKEN]}, 202),
        ("/v2/models/tensorrt_llm/generate", {"input_ids": [BROKEN_TOKEN]}, 500),
    ]:
        assert server.http.post(route, json=body).status_code == status
    inputs = triton.tensors(input_ids=[BROKEN_TOKEN], request_output_len=2)
    with triton.connect(server) as client:
        with pytest.raises(InferenceServerException, match="not finite"):
            client.infer("tensorrt_llm", inputs)
        results = triton.open_stream(client)
        client.async_stream_infer("tensorrt_llm", inputs)
        assert "not finite" in str(results.get(timeout=60))
    wait_until(lambda: growth(server, before)["requests_total:failed"] == 5)
    assert growth(server, before)["errors_total:generation_failed"] == 5


def test_metrics_count_draft_tokens_and_preemptions(server):
    wait_for_worker_counters(server)
    before = scrape(server)
    # Every token is the same one, so every draft token is accepted.
    server.client.generate(prompt=[50] * 8, max_tokens=200, temperature=0, logit_bias={"50": 100})
    wait_until(lambda: growth(server, before)["right_guesses_total"] > 150)
    server.wait_until_idle()
    grown = growth(server, before)
    assert grown["right_guesses_total"] == grown["guessed_tokens_total"] < 200
    assert grown["preemptions_total"] == 0

    # Both start at once, and the cache cannot hold both to their ends.
    body = {"prompt": [[60], [61]], "max_tokens": 200, "ignore_eos": True, "seed": 1}
    server.http.post("/v1/completions", json=body).raise_for_status()
    wait_until(lambda: growth(server, before)["preemptions_total"] >= 1)
