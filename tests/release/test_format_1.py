"""A database that release 4cbf4ae left behind opens whole: what had ended replays, and the rest completes.

format_1.json has the database's `keys`, and for each request what that release went on to log and answer.
The release ran its portable path, whose bits have since changed, so new logprobs are only close to its own.
"""

import json
import re
from contextlib import contextmanager
from pathlib import Path

import pytest

from gpu_workers.backends.cpu.paths import SHARED_NUMERICS
from tests.release import redis_dump
from tests.support import hashed_models
from tests.support.processes import RedisServer, Server
from tests.support.waiting import wait_until

FIXTURE = json.loads(Path(__file__).with_name("format_1.json").read_text())
REQUESTS = FIXTURE["requests"]
# The unfinished ones that had logged tokens.
WITH_OUTPUT = ("paused", "running-beams", "running-grammar", "running-tool-call", "running-response")
API_KEY = "format-1-key"
HEADERS = {"authorization": f"Bearer {API_KEY}"}
# Fields that replies and logs have gained since.
ADDED_FIELDS = re.compile(
    r',"(?:stop_reason":null|(?:system_)?fingerprint":"fp_\w+"|text_offset":\d+'
    r'|model_version":"\w+"|prompt_tokens_details":{"cached_tokens":\d+})'
)
NUMERICS_CHANGED = f',"numerics_changed":{{"from":null,"to":"{SHARED_NUMERICS}"}}'
FRACTION = re.compile(r"-?\d+\.\d+(?:e-\d+)?")


def as_in_the_release(text):
    return ADDED_FIELDS.sub("", text)


def assert_alike(text, expected):
    """Equal but for the last digits of logprobs."""
    text = as_in_the_release(text).replace(NUMERICS_CHANGED, "")
    assert FRACTION.sub("#", text) == FRACTION.sub("#", expected)
    numbers, expected_numbers = (list(map(float, FRACTION.findall(each))) for each in (text, expected))
    assert numbers == pytest.approx(expected_numbers, abs=0.002)


@contextmanager
def serving(keys, folder):
    hashed_models.write_model(folder / "model", "llama")
    with RedisServer(folder) as redis, pytest.MonkeyPatch.context() as patch:
        redis_dump.restore(redis.client, keys)
        # Replies repeat the model's name, which was this relative path.
        patch.chdir(folder)
        settings = {"model": "model", "backend": "cpu-portable", "api_key": API_KEY}
        with Server(folder, redis_url=redis.url, **settings) as server:
            yield server


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    with serving(FIXTURE["keys"], tmp_path_factory.mktemp("format-1")) as server:
        yield server


def test_the_fixture_caught_requests_in_every_state():
    def stored_events(name):
        return len(FIXTURE["keys"][f"tokenline:events:{REQUESTS[name]['id']}"]["value"])

    states = {request["state"] for request in REQUESTS.values()}
    assert states == {None, "queued", "running", "paused", "completed", "failed", "cancelled"}
    for name in WITH_OUTPUT:
        assert 1 < stored_events(name) < len(REQUESTS[name]["log"]) - 1


@pytest.mark.parametrize("name", REQUESTS)
def test_each_request_ends_as_it_did_under_the_release(upgraded, name):
    request = REQUESTS[name]
    if "reply" in request:
        # The same POST with the same idempotency key attaches to the stored request.
        headers = HEADERS | {"idempotency-key": name}
        response = upgraded.http.post(request["route"], json=request["body"], headers=headers)
        assert response.headers["x-request-id"] == request["id"]
        assert_alike(response.text, request["reply"])
        if request["state"] == "completed":
            assert as_in_the_release(response.text) == request["reply"]

    record, log = f"tokenline:request:{request['id']}", f"tokenline:events:{request['id']}"
    wait_until(lambda: upgraded.redis.hget(record, "state") in ("completed", "failed", "cancelled"))
    events = [entry["data"] for _, entry in upgraded.redis.xrange(log)]
    assert_alike("\n".join(events), "\n".join(request["log"]))
    num_stored = len(FIXTURE["keys"].get(log, {"value": ()})["value"])
    assert list(map(as_in_the_release, events[:num_stored])) == request["log"][:num_stored]
    changes = [index for index, event in enumerate(events) if NUMERICS_CHANGED in event]
    assert changes == ([num_stored] if name in WITH_OUTPUT else [])
    if name in WITH_OUTPUT:
        # From here on, every byte of the weights counts.
        (worker,) = upgraded.stages("worker")
        origin = upgraded.redis.hmget(record, "fingerprint", "numerics")
        assert origin == [worker["fingerprint"], SHARED_NUMERICS]
    endings = [entry["id"] for _, entry in upgraded.redis.xrange("tokenline:finished")]
    assert endings.count(request["id"]) == 1


def test_a_stored_response_can_be_continued(upgraded):
    earlier, later = REQUESTS["finished-response"], REQUESTS["running-response"]
    stored = upgraded.http.get(f"/v1/responses/resp_{earlier['id']}", headers=HEADERS).json()
    assert (stored["instructions"], stored["metadata"]) == ("Be brief.", {"a": "b"})

    body = later["body"] | {"background": False, "stream": False}
    again = upgraded.http.post("/v1/responses", json=body, headers=HEADERS).json()
    expected = "".join(json.loads(event).get("text", "") for event in later["log"])
    assert again["output"][0]["content"][0]["text"] == expected


def with_the_names_of(stored, written):
    """Leaves out the fields that have been added since, at any depth."""
    if isinstance(stored, dict):
        return {name: with_the_names_of(value, written[name]) for name, value in stored.items()}
    if isinstance(stored, list):
        return [with_the_names_of(*pair) for pair in zip(stored, written, strict=True)]
    return written


def test_requests_are_still_stored_under_the_same_names():
    from tokenline.protocol import codec
    from tokenline.protocol.request import Job, Request

    records = [key["value"] for name, key in FIXTURE["keys"].items() if name.startswith("tokenline:request:")]
    stored = [(Request, record["request"]) for record in records if "request" in record]
    stored += [(Job, record["job"]) for record in records if "job" in record]
    assert len(stored) > 12
    for kind, text in stored:
        written = json.loads(codec.to_json(codec.from_json(kind, text.encode())))
        assert with_the_names_of(json.loads(text), written) == json.loads(text)
