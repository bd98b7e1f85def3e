"""The database of test_format_1.py, as if the release had run its model in float32, as its fallback did."""

import json
from pathlib import Path

import pytest

from tests.release.test_format_1 import HEADERS, NUMERICS_CHANGED, WITH_OUTPUT, assert_alike, serving
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

FIXTURE = json.loads(Path(__file__).with_name("format_1.json").read_text().replace("-bfloat16", "-float32"))


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    with serving(FIXTURE["keys"], tmp_path_factory.mktemp("other-bits")) as server:
        yield server


@pytest.mark.parametrize("name", WITH_OUTPUT)
def test_it_goes_on_from_its_tokens_and_its_next_event_says_so(upgraded, name):
    request = FIXTURE["requests"][name]
    record, log = f"tokenline:request:{request['id']}", f"tokenline:events:{request['id']}"
    if "reply" in request:
        headers = HEADERS | {"idempotency-key": name}
        response = upgraded.http.post(request["route"], json=request["body"], headers=headers)
        assert_alike(response.text, request["reply"])
    wait_until(lambda: upgraded.redis.hget(record, "state") in ("completed", "failed"))
    events = [entry["data"] for _, entry in upgraded.redis.xrange(log)]
    assert NUMERICS_CHANGED in events[len(FIXTURE["keys"][log]["value"])]
    assert_alike("\n".join(events), "\n".join(request["log"]))
