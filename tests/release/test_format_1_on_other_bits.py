"""The database of test_format_1.py, as if the release had run its model in float32, as its fallback did."""

import json
from pathlib import Path

import pytest

from tests.release.test_format_1 import API_KEY, as_in_the_release, serving
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

FIXTURE = json.loads(Path(__file__).with_name("format_1.json").read_text().replace("-bfloat16", "-float32"))
REQUESTS = FIXTURE["requests"]
RESUMED = ["paused", "running-beams", "running-grammar", "running-tool-call", "running-response"]


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    with serving(FIXTURE["keys"], tmp_path_factory.mktemp("other-bits")) as server:
        yield server


@pytest.mark.parametrize("name", RESUMED)
def test_it_goes_on_from_its_tokens_and_its_next_event_says_so(upgraded, name):
    request = REQUESTS[name]
    if "reply" in request:
        headers = {"authorization": f"Bearer {API_KEY}", "idempotency-key": name}
        response = upgraded.http.post(request["route"], json=request["body"], headers=headers)
        assert (
            as_in_the_release(response.text).replace(
                ',"numerics_changed":{"from":null,"to":"cpu-portable"}', ""
            )
            == request["reply"]
        )
    record, log = f"tokenline:request:{request['id']}", f"tokenline:events:{request['id']}"
    wait_until(lambda: upgraded.redis.hget(record, "state") in ("completed", "failed"))
    events = [json.loads(as_in_the_release(entry["data"])) for _, entry in upgraded.redis.xrange(log)]
    first_new_event = events[len(FIXTURE["keys"][log]["value"])]
    assert first_new_event.pop("numerics_changed") == {"from": None, "to": "cpu-portable"}
    assert events == list(map(json.loads, request["log"]))
    # From here on, every byte of the weights counts.
    (worker,) = upgraded.stages("worker")
    numerics = f"cpu-portable+{worker['platform_fingerprint']}"
    assert upgraded.redis.hmget(record, "fingerprint", "numerics") == [worker["fingerprint"], numerics]
