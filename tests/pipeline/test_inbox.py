"""Requests that producers add straight to Redis."""

import json

import pytest

from tests.support.waiting import wait_until

INBOX = "tokenline:requests"
BODY = {"prompt": "Hi", "max_tokens": 3, "seed": 1, "ignore_eos": True}


def final_log(server, request_id):
    record = f"tokenline:request:{request_id}"
    wait_until(lambda: server.redis.hget(record, "state") in ("completed", "failed"))
    return [json.loads(entry["data"]) for _, entry in server.redis.xrange(f"tokenline:events:{request_id}")]


def submit(server, **fields):
    return server.redis.xadd(INBOX, fields)


def test_an_entry_gives_what_http_gives(toy_server):
    log = final_log(toy_server, submit(toy_server, request=json.dumps(BODY)))
    assert [event["type"] for event in log] == ["accepted", "token", "token", "token", "done"]
    (over_http,) = toy_server.client.generate(**BODY)["choices"]
    assert [event["token_id"] for event in log[1:-1]] == over_http["token_ids"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"request": "{"}, "not valid JSON"),
        ({"request": b"\xff\xfe"}, "not valid JSON"),
        ({"request": json.dumps(BODY | {"guided_json": '{"const": "\\ud800"}'})}, "`guided_json`"),
        ({"body": "{}"}, "no `request`"),
        ({"request": json.dumps(BODY), "seed": "4"}, "`seed`"),
        ({"request": json.dumps(BODY), "id": "a b"}, "`id`"),
        ({"request": json.dumps(BODY | {"top_p": 3})}, "`top_p`"),
        ({"request": json.dumps(BODY | {"prompt": [99999]})}, "99999"),
    ],
)
def test_a_bad_entry_gets_an_error_event(toy_server, fields, cause):
    (event,) = final_log(toy_server, submit(toy_server, **fields))
    assert cause in event["error"]["message"]


def test_an_id_never_overwrites(toy_server):
    submit(toy_server, id="mine", request=json.dumps(BODY))
    second = submit(toy_server, id="mine", request=json.dumps(BODY | {"max_tokens": 9}))
    assert "already exists" in final_log(toy_server, second)[0]["error"]["message"]
    assert len(final_log(toy_server, "mine")) == 5


@pytest.mark.slow
def test_a_backlog_drains_and_does_not_starve_streams(toy_server, toy_streams):
    redis = toy_server.redis
    backlog = [f"bulk-{index}" for index in range(2000)]
    # Twice the worker's batch.
    max_admitted = 512
    redis.xgroup_create("tokenline:finished", "backlog", "$", mkstream=True)
    with toy_server.steps.held():
        with redis.pipeline() as pipeline:
            for request_id in backlog:
                pipeline.xadd(INBOX, {"id": request_id, "request": json.dumps(BODY)})
            pipeline.execute()
        toy_server.wait_for_sequences(256)
        wait_until(lambda: redis.zcard("tokenline:active:inbox") >= max_admitted)
        assert redis.xlen(INBOX) == len(backlog) - max_admitted

        interactive = toy_server.client.submit(**BODY)
        toy_server.wait_for_sequences(256 + 1)
        # It needs only its own steps, though hundreds came before it.
        toy_server.steps.allow(BODY["max_tokens"])
        assert final_log(toy_server, interactive)[-1]["state"] == "completed"
        with toy_streams.midway(toy_server):
            assert redis.xlen(INBOX) > 0

    finished = []
    while len(finished) < len(backlog):
        assert redis.zcard("tokenline:active:inbox") <= max_admitted
        ((_, entries),) = redis.xreadgroup("backlog", "me", {"tokenline:finished": ">"}, block=60_000)
        finished += [(entry["id"], entry["state"]) for _, entry in entries if entry["id"].startswith("bulk")]
    assert sorted(finished) == sorted((request_id, "completed") for request_id in backlog)
    toy_streams.assert_unchanged()
